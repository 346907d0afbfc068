"""Finds a norm's channels, their axis, and whatever else the layer does, whichever library it comes from."""

import copy
import functools
import inspect
import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.lazy import LazyModuleMixin

from normlab_kernels import recognition
from normlab_kernels.online_batch_norm import OnlineBatchNorm
from normlab_kernels.row_norm import DynamicTanh, SampleRMSNorm
from normlab_kernels.vector_norm import NormalizeScale

_NAMED_AS_NORM = re.compile("(?<!weight)(?<!spectral)norm(?!al|ed)", re.IGNORECASE)
_ROW_NORMS = (nn.LayerNorm, nn.RMSNorm, DynamicTanh)
_NORMS = (_NormBase, nn.GroupNorm, OnlineBatchNorm, NormalizeScale, SampleRMSNorm, *_ROW_NORMS)


@dataclass(frozen=True)
class Site:
    """A norm's place in a model."""

    channels: int
    axis: int = 1  # of the channels: 1 or −1
    per_position: bool = False  # whether the model's own norm took each token or pixel alone
    type: str | None = None  # the model's own norm, and its options, as a spec names them
    options: dict[str, Any] = field(default_factory=dict)
    formula: recognition.Formula | None = None
    steps: tuple[str, ...] = ()  # the children that run after the norm, such as timm's `drop` and `act`
    dimensions: int = 0  # the 2 of BatchNorm2d; 0 if the class does not say


def site_of(layer: nn.Module) -> Site | str | None:
    """None if the layer is no norm, and the reason if it is one that cannot be replaced."""
    if "_normlab_site" in vars(layer):
        site: Site = vars(layer)["_normlab_site"]
        return site
    if isinstance(layer, LazyModuleMixin) and isinstance(layer, _NormBase):
        return "it is lazy, so run the model once first"
    if isinstance(layer, _ROW_NORMS) and len(layer.normalized_shape) != 1:
        return "it normalizes several dimensions, and any of them could be the channels"
    base = next(
        each for each in type(layer).__mro__ if each.__module__.startswith(("torch.nn.m", "normlab_k"))
    )
    if isinstance(layer, _NORMS) and type(layer).forward is base.forward:  # type: ignore[attr-defined]
        return _declared(layer) or "it does not say how many channels it has"

    is_norm = isinstance(layer, _NORMS) or "running_var" in layer._buffers
    if not is_norm:
        if any(True for child in layer.children() for _ in child.parameters()):
            return None
        is_norm = bool(_NAMED_AS_NORM.search(type(layer).__name__))
    if not is_norm and layer._modules:
        return None
    found = _probed(layer, base)
    if found and len(inspect.signature(layer.forward).parameters) > 1:
        return f"{type(layer).__name__} takes a second argument, such as a gate"
    return found or (f"{type(layer).__name__} was not found to compute a plain norm" if is_norm else None)


def _declared(layer: Any) -> Site | None:
    """What the attributes of PyTorch's classes and of ours say. The frozen batch norms have only buffers."""
    if isinstance(layer, DynamicTanh):
        return Site(layer.normalized_shape[0], 1 if layer.channels_first else -1, not layer.channels_first)
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        kind = "layer_norm" if isinstance(layer, nn.LayerNorm) else "rms_norm"
        return Site(layer.normalized_shape[0], -1, True, kind, {"eps": layer.eps})
    if isinstance(layer, nn.GroupNorm):
        options: dict[str, Any] = {"eps": layer.eps, "groups": layer.num_groups}
        return Site(layer.num_channels, type="group_norm", options=options)
    if isinstance(layer, _BatchNorm):
        shared_by = getattr(layer, "statistics_group_size", int(not isinstance(layer, nn.SyncBatchNorm)))
        options = {"eps": layer.eps, "momentum": layer.momentum, "statistics_group_size": shared_by}
        kinds = enumerate((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), 1)
        dimensions = next((count for count, each in kinds if isinstance(layer, each)), 0)
        return Site(layer.num_features, type="batch_norm", options=options, dimensions=dimensions)
    if isinstance(layer, _NormBase | OnlineBatchNorm | NormalizeScale):
        return Site(layer.num_features)
    if "running_var" in layer._buffers:
        return Site(
            layer.running_var.numel(), type="batch_norm", options={"eps": getattr(layer, "eps", 1e-5)}
        )
    return None if layer.weight is None else Site(len(layer.weight))


def _probed(layer: nn.Module, base: Any) -> Site | None:
    """The site of a layer that computes a norm we know, and then calls each of its children in turn."""
    bare = copy.copy(layer)
    if recognition.is_adopted(bare):
        recognition.release(bare)
    bare._modules = {}
    vars(bare).update(dict.fromkeys(layer._modules, torch.clone))
    if isinstance(layer, _NormBase | nn.GroupNorm) or "running_var" in layer._buffers:
        declared = _declared(layer)
        guesses = [replace(declared, axis=axis) for axis in (1, -1)] if declared else []
    elif (formula := recognition.formula_of(bare)) and formula.width:
        kind, eps = "layer_norm" if formula.centred else "rms_norm", recognition.eps_of(formula, layer)
        guesses = [Site(formula.width, formula.dimension, True, kind, {"eps": eps}, formula)]
    else:
        return None
    with recognition.probing():
        stand_in = recognition.stand_in_for(bare, torch.float32).eval()
        for site, rank in itertools.product(guesses, (4, 3, 5, 2)):
            x = torch.randn(*(2, 3, 5, 7)[: rank - 1], site.channels).movedim(-1, site.axis)
            y = recognition.answer(stand_in, x)
            if y is not None and (site.formula or _is_plain(stand_in, base, x, y, site)):
                site = replace(site, steps=tuple(layer._modules))
                return site if _ends_in(site.steps, stand_in, x, y) else None
    return None


def _is_plain(stand_in: Any, base: Any, x: Tensor, y: Tensor, site: Site) -> bool:
    x, y = x.movedim(site.axis, 1), y.movedim(site.axis, 1)
    try:
        if base is nn.Module:
            tensors = {
                key: getattr(stand_in, key) for key in ("running_mean", "running_var", "weight", "bias")
            }
            expected = nn.functional.batch_norm(x, **tensors, eps=site.options["eps"])
        else:
            expected = base.forward(stand_in, x)
    except (AttributeError, RuntimeError, ValueError):  # It has other tensors, or takes another rank.
        return False
    return torch.allclose(y, expected, rtol=1e-3, atol=1e-3)


def _ends_in(children: tuple[str, ...], stand_in: nn.Module, x: Tensor, y: Tensor) -> bool:
    """Each child becomes a function that commutes with no other, so the result shows how they were called."""
    marked = copy.copy(stand_in)
    for index, name in enumerate(children):
        vars(marked)[name] = mark = functools.partial(lambda shift, value: torch.sin(value + shift), index)
        y = mark(y)
    result = recognition.answer(marked, x)
    return result is not None and torch.allclose(result, y, atol=1e-4)
