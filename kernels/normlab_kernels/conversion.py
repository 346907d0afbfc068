"""Swaps our batch norms into a model that was built with PyTorch's, and back."""

import sys
import warnings
from collections.abc import Iterator, Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from normlab_kernels import fusion
from normlab_kernels.batch_norm import (
    ADDED_DEFAULTS,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    BatchNormBase,
    options_lost_in_stock,
)
from normlab_kernels.buffers import is_half, widen_buffers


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
}
STOCK: Mapping[type, type] = {ours: stock for stock, ours in OURS.items()}


def convert(
    model: nn.Module, *, statistics_group_size: int | None = None, fuse: bool = False, verbose: bool = True
) -> nn.Module:
    """Turn PyTorch's batch norms into ours, in place, and return the model.

    Each layer stays the same object, so its parameters, hooks and attributes remain, and an optimizer made
    earlier goes on working. A warning names the layers that cannot be converted.

    statistics_group_size: where given, it also applies to the layers that are ours already.
    fuse: run norm + ReLU and norm + add + ReLU as one kernel, wherever that is sure to give the same result.
    verbose: with `fuse`, print `fusion_report(model)` to standard error.
    """
    layers, left = [], {}
    for name, layer in _batch_norms(model):
        if reason := _why_not_convertible(layer):
            left[name] = reason
        else:
            layers.append(layer)
    if statistics_group_size is not None:
        # The constructor knows which sizes are valid, and that ghost batches rule them out.
        for ghost in {None, *(getattr(layer, "ghost_batch_size", None) for layer in layers)}:
            BatchNorm1d(1, statistics_group_size=statistics_group_size, ghost_batch_size=ghost)
    unshared = "" if statistics_group_size is None else ", and statistics_group_size does not apply to them"
    _warn_of(left, f"convert left these layers as they were{unshared}")

    for layer in layers:
        if not _is_ours(layer):
            _make_ours(layer)
        if statistics_group_size is not None:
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
    layers = {name: layer for name, layer in _batch_norms(model) if _is_ours(layer)}
    left = {name: reason for name, layer in layers.items() if (reason := _why_not_revertible(layer))}
    _warn_of(left, "revert left these layers as they were")
    fusion.unfuse(model)
    for name, layer in layers.items():
        if name not in left:
            _make_stock(layer)
    return model


def _make_stock(layer: nn.Module) -> None:
    shared = vars(layer)["statistics_group_size"] == 0
    _change_class(layer, nn.SyncBatchNorm if shared else STOCK[_class_of(layer)])
    for name in ADDED_DEFAULTS:
        vars(layer).pop(name, None)
    if shared:
        vars(layer).setdefault("process_group", None)
    weight = next(layer.parameters(), None)
    if weight is not None and is_half(weight):  # PyTorch wants one dtype for parameters and buffers
        layer.to(weight.dtype)


def _make_ours(layer: nn.Module) -> None:
    vars(layer).update(ADDED_DEFAULTS, statistics_group_size=0 if isinstance(layer, nn.SyncBatchNorm) else 1)
    _change_class(layer, OURS[_class_of(layer)])
    if isinstance(layer, BatchNormBase):  # a lazy layer has no values yet
        widen_buffers(layer)


def _why_not_convertible(layer: nn.Module) -> str | None:
    if _is_ours(layer):
        return None
    if _class_of(layer) not in OURS:
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if getattr(layer, "process_group", None) is not None:
        return "it has a process group of its own"
    if taken := [name for name in ("forward", *ADDED_DEFAULTS) if name in vars(layer) | layer._modules]:
        return f"it has its own `{taken[0]}`"
    return None


def _why_not_revertible(layer: nn.Module) -> str | None:
    if _class_of(layer) not in STOCK:
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    shared = vars(layer)["statistics_group_size"] == 0
    if isinstance(layer, SyncBatchNorm) and not shared:
        return "PyTorch's SyncBatchNorm would share statistics among all ranks"
    if shared and not isinstance(layer, BatchNormBase):
        return "PyTorch has no lazy SyncBatchNorm"
    lost = options_lost_in_stock(layer)
    return f"PyTorch's layer has no {lost}" if lost else None


def _batch_norms(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, layer) for name, layer in model.named_modules() if isinstance(layer, _BatchNorm))


def _is_ours(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNormBase) or _class_of(layer) in STOCK


def _class_of(layer: nn.Module) -> type:
    return parametrize.type_before_parametrizations(layer)


def _change_class(layer: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(layer):  # PyTorch gave it a subclass of its own, with the properties
        new = type(type(layer).__name__, (new,), dict(vars(type(layer))))
    layer.__class__ = new


def _warn_of(reasons: dict[str, str], heading: str) -> None:
    if reasons:
        warnings.warn("\n".join([f"{heading}:", *fusion.lines_by_reason(reasons)]), stacklevel=3)
