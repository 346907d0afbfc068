"""Swaps our norms into a model that was built with PyTorch's or another library's, and back."""

import sys
import warnings
from collections.abc import Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import parametrize

from normlab_kernels import fusion, recognition
from normlab_kernels.batch_norm import (
    ADDED_DEFAULTS,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    BatchNormBase,
    options_lost_in_stock,
)
from normlab_kernels.buffers import WideBuffers, is_half, widen_buffers
from normlab_kernels.group_norm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from normlab_kernels.row_norm import LayerNorm, RMSNorm


class SyncBatchNorm(BatchNormBase, nn.SyncBatchNorm):
    """What `convert` makes of PyTorch's: a batch norm over (N, C, ...)."""


# A lazy layer's first call looks up `forward`, and only then turns the layer into `cls_to_become`.
class LazyBatchNorm1d(nn.LazyBatchNorm1d):
    cls_to_become, forward = BatchNorm1d, BatchNormBase.forward


class LazyBatchNorm2d(nn.LazyBatchNorm2d):
    cls_to_become, forward = BatchNorm2d, BatchNormBase.forward


class LazyBatchNorm3d(nn.LazyBatchNorm3d):
    cls_to_become, forward = BatchNorm3d, BatchNormBase.forward


# Exact classes: a subclass may compute something else.
OURS: Mapping[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    nn.LazyBatchNorm1d: LazyBatchNorm1d,
    nn.LazyBatchNorm2d: LazyBatchNorm2d,
    nn.LazyBatchNorm3d: LazyBatchNorm3d,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.GroupNorm: GroupNorm,
    nn.InstanceNorm1d: InstanceNorm1d,
    nn.InstanceNorm2d: InstanceNorm2d,
    nn.InstanceNorm3d: InstanceNorm3d,
}
STOCK: Mapping[type, type] = {ours: stock for stock, ours in OURS.items()}
_NORMS = (_BatchNorm, _InstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def convert(
    model: nn.Module, *, statistics_group_size: int | None = None, fuse: bool = False, verbose: bool = True
) -> nn.Module:
    """Turn PyTorch's norms into ours, in place, and return the model.

    Layer norms and RMS norms of other classes, such as transformers' and timm's, are tried on sample inputs.
    Those that compute what a kernel of ours does then run on it.

    Each layer stays the same object, so its parameters, hooks and attributes remain, and an optimizer made
    earlier goes on working. A warning names the layers that cannot be converted.

    statistics_group_size: for the batch norms, including those that are ours already.
    fuse: run batch norm + ReLU and + add + ReLU as one kernel, wherever that is sure to give the same result.
    verbose: with `fuse`, print `fusion_report(model)` to standard error.
    """
    layers, formulas, left = [], {}, {}
    for name, layer in model.named_modules():
        if recognition.is_adopted(layer):
            continue
        if not _is_ours(layer) and (formula := recognition.formula_of(layer)):
            formulas[layer] = formula
        elif isinstance(layer, _NORMS) or recognition.is_named_as_norm(layer):
            if reason := _why_not_convertible(layer):
                left[name] = reason
            else:
                layers.append(layer)
    if statistics_group_size is not None:
        # The constructor knows which sizes are valid, and which options rule them out.
        local = {(vars(each).get("ghost_batch_size"), vars(each).get("renorm", False)) for each in layers}
        for ghost, renorm in {(None, False), *local}:
            BatchNorm1d(1, statistics_group_size=statistics_group_size, ghost_batch_size=ghost, renorm=renorm)
    unshared = "" if statistics_group_size is None else ", and statistics_group_size does not apply to them"
    warn_of(left, f"convert left these layers as they were{unshared}")

    for layer, formula in formulas.items():
        recognition.adopt(layer, formula)
    for layer in layers:
        if not _is_ours(layer):
            _make_ours(layer)
        if statistics_group_size is not None and isinstance(layer, _BatchNorm):
            vars(layer)["statistics_group_size"] = statistics_group_size
    if fuse:
        fusion.fuse(model)
        if verbose:
            print(fusion.fusion_report(model), file=sys.stderr)
    return model


def revert(model: nn.Module) -> nn.Module:
    """Undo `convert`, in place, and return the model.

    A layer that shares statistics among all ranks becomes a `SyncBatchNorm`. A warning names the layers that
    stay ours, because they use an option that PyTorch's lack.
    """
    layers = {name: layer for name, layer in model.named_modules() if _is_ours(layer)}
    left = {name: reason for name, layer in layers.items() if (reason := _why_not_revertible(layer))}
    warn_of(left, "revert left these layers as they were")
    fusion.unfuse(model)
    for layer in filter(recognition.is_adopted, model.modules()):
        recognition.release(layer)
    for name, layer in layers.items():
        if name not in left:
            _make_stock(layer)
    return model


def _make_stock(layer: nn.Module) -> None:
    shared = vars(layer).get("statistics_group_size") == 0
    _change_class(layer, nn.SyncBatchNorm if shared else STOCK[_class_of(layer)])
    for name in _added_defaults(layer):
        vars(layer).pop(name, None)
    if shared:
        vars(layer).setdefault("process_group", None)
    weight = next(layer.parameters(), None)
    if weight is not None and is_half(weight):  # PyTorch wants one dtype for parameters and buffers
        layer.to(weight.dtype)


def _make_ours(layer: nn.Module) -> None:
    vars(layer).update(_added_defaults(layer))
    if isinstance(layer, nn.SyncBatchNorm):
        vars(layer)["statistics_group_size"] = 0
    _change_class(layer, OURS[_class_of(layer)])
    if isinstance(layer, WideBuffers):  # a lazy layer has no values yet
        widen_buffers(layer)


def _why_not_convertible(layer: nn.Module) -> str | None:
    if _is_ours(layer):
        return None
    if _class_of(layer) not in OURS and not isinstance(layer, _BatchNorm | _InstanceNorm | nn.GroupNorm):
        return f"{type(layer).__name__} was not found to compute a plain layer norm or RMS norm"
    if _class_of(layer) not in OURS:
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if getattr(layer, "process_group", None) is not None:
        return "it has a process group of its own"
    if taken := [
        name for name in ("forward", *_added_defaults(layer)) if name in vars(layer) | layer._modules
    ]:
        return f"it has its own `{taken[0]}`"
    return None


def _why_not_revertible(layer: nn.Module) -> str | None:
    if _class_of(layer) not in STOCK:
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    shared = vars(layer).get("statistics_group_size") == 0
    if isinstance(layer, SyncBatchNorm) and not shared:
        return "PyTorch's SyncBatchNorm would share statistics among all ranks"
    if shared and not isinstance(layer, BatchNormBase):
        return "PyTorch has no lazy SyncBatchNorm"
    if isinstance(layer, _BatchNorm):
        lost = options_lost_in_stock(layer)
    else:
        lost = f"activation={layer.activation!r}" if _added_defaults(layer) and layer.activation else ""
    return f"PyTorch's layer has no {lost}" if lost else None


def _added_defaults(layer: nn.Module) -> Mapping[str, object]:
    if isinstance(layer, _BatchNorm):
        return ADDED_DEFAULTS
    return {"activation": None} if isinstance(layer, _InstanceNorm | nn.GroupNorm) else {}


def _is_ours(layer: nn.Module) -> bool:
    return isinstance(layer, (BatchNormBase, *STOCK))


def _class_of(layer: nn.Module) -> type:
    return parametrize.type_before_parametrizations(layer)


def _change_class(layer: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(layer):  # PyTorch gave it a subclass of its own, with the properties
        new = type(type(layer).__name__, (new,), dict(vars(type(layer))))
    layer.__class__ = new


def warn_of(reasons: dict[str, str], heading: str) -> None:
    if reasons:
        warnings.warn("\n".join([f"{heading}:", *fusion.lines_by_reason(reasons)]), stacklevel=3)
