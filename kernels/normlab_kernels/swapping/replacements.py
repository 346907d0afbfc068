"""Makes the norm that a spec names, in the form that a site needs."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normlab_kernels import checks
from normlab_kernels.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormBase
from normlab_kernels.group_norm import GroupNorm, InstanceNormBase
from normlab_kernels.online_batch_norm import OnlineBatchNorm
from normlab_kernels.row_norm import DynamicTanh, LayerNorm, RMSNorm, SampleRMSNorm
from normlab_kernels.swapping.sites import Site
from normlab_kernels.vector_norm import L2Norm, NormalizeScale

Built = tuple[nn.Module, int]
"""A layer, and the axis at which it takes its channels."""


class BatchNormNd(BatchNormBase):
    """Batch norm over (N, C, ...), for a place whose number of dimensions is not known."""

    def _check_input_dim(self, input: Tensor) -> None:
        checks.check_input(input)


class SampleGroupNorm(GroupNorm):
    """Group norm with one channel in each group, or over the whole sample where that is a single value.

    A value that is normalized alone is always 0, which would cut the model in two.
    """

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if any(side != 1 for side in input.shape[2:]):
            return super().forward(input, mask)
        return nn.functional.group_norm(input, 1, self.weight, self.bias, self.eps)


class PositionGroupNorm(GroupNorm):
    """Group norm of each row of (..., C) alone."""

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input.reshape(-1, self.num_channels)).view(input.shape)


class PositionL2Norm(L2Norm):
    """Divides each row of (..., C) by its L2 norm."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).view(x.shape)


_TAKE_A_RELU = (BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormNd, OnlineBatchNorm, GroupNorm)


def _batch_norm(site: Site, **options: Any) -> Built:
    kinds = (BatchNormNd, BatchNorm1d, BatchNorm2d, BatchNorm3d)
    return kinds[site.dimensions](site.channels, **options), 1


def _group_norm(site: Site, groups: int = 4, eps: float = 1e-5, affine: bool = True) -> Built:
    checks.check_count("groups", groups)
    most = min(groups, max(site.channels // 2, 1) if site.per_position else site.channels)
    groups = next(count for count in range(most, 0, -1) if site.channels % count == 0)
    if site.per_position:
        return PositionGroupNorm(groups, site.channels, eps, affine), -1
    return (SampleGroupNorm if groups == site.channels else GroupNorm)(groups, site.channels, eps, affine), 1


def _layer_norm(site: Site, eps: float = 1e-5, affine: bool = True) -> Built:
    return (
        (LayerNorm(site.channels, eps, affine), -1)
        if site.per_position
        else _group_norm(site, 1, eps, affine)
    )


def _rms_norm(site: Site, eps: float = 1e-5, affine: bool = True) -> Built:
    kind, axis = (RMSNorm, -1) if site.per_position else (SampleRMSNorm, 1)
    return kind(site.channels, eps, affine), axis


def _instance_norm(site: Site, eps: float = 1e-5, affine: bool = True) -> Built:
    return SampleGroupNorm(site.channels, site.channels, eps, affine), 1


def _dynamic_tanh(site: Site, alpha: float = 0.5) -> Built:
    return DynamicTanh(site.channels, alpha, channels_first=site.axis == 1), site.axis


BUILDERS: Mapping[str, Callable[..., Built]] = {
    "batch_norm": _batch_norm,
    "online_batch_norm": lambda site, **options: (OnlineBatchNorm(site.channels, **options), 1),
    "l2_norm": lambda site: (PositionL2Norm(), -1) if site.per_position else (L2Norm(), 1),
    "normalize_scale": lambda site, **options: (NormalizeScale(site.channels, **options), 1),
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "instance_norm": _instance_norm,
    "dynamic_tanh": _dynamic_tanh,
    "none": lambda site: (nn.Identity(), site.axis),
}


def builder_of(
    norm: str | Mapping[str, Any] | Callable[[str, int], nn.Module],
) -> Callable[[str, Site], Built]:
    """From a layer's name and site to the new layer."""
    if isinstance(norm, type | nn.Module):
        raise ValueError("norm is a name, a dict of options, or a function of a layer's name and channels")
    if callable(norm):
        return lambda name, site: (norm(name, site.channels), 1)
    options: dict[str, Any] = dict(norm) if isinstance(norm, Mapping) else {"type": norm}
    kind: Any = options.pop("type", None)
    checks.check_choice("the norm's type", kind, tuple(BUILDERS))
    options.pop("name", None)  # The model has named its layers.
    if options.get("p") == "Infinity":
        options["p"] = float("inf")
    if (decay := options.pop("decay", None)) is not None:
        checks.check_number("decay", decay, high=1)
        if "momentum" in options:
            raise ValueError("give momentum or decay, not both: decay is 1 − momentum")
        options["momentum"] = 1 - decay
    if "eps" in options:
        checks.check_number("eps", options["eps"])

    def build(_name: str, site: Site) -> Built:
        try:
            return BUILDERS[kind](site, **(site.options if site.type == kind else {}) | options)
        except TypeError as error:
            raise ValueError(f"{kind} cannot take the options {options}: {error}") from None

    return build


def mixes_positions(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNormBase | OnlineBatchNorm | SampleGroupNorm)


def in_place_of(old: nn.Module, site: Site, new: nn.Module, axis: int, model: nn.Module) -> nn.Module:
    """`new`, with what it can use of the old layer, and hooks for the rest. A wrapper would change keys."""
    tensors = itertools.chain(old.parameters(), old.buffers(), model.parameters())
    like = next((each for each in tensors if each.is_floating_point()), torch.empty(0))
    new.to(like.device, like.dtype)
    _take_over_values(old, site, new)
    if site.per_position and not hasattr(new, "weight"):  # Several language models ask it for their dtype.
        new.register_buffer("weight", like.new_ones(site.channels), persistent=False)
    if axis != site.axis:
        new.register_forward_pre_hook(_channels_first if axis == 1 else _channels_last)
        new.register_forward_hook(_back_to_last if axis == 1 else _back_to_first)
    steps = _steps_after(old, site)
    if [type(each) for each in steps] == [nn.ReLU] and type(new) in _TAKE_A_RELU:
        vars(new)["activation"], steps = "relu", []
    names = tuple(f"then_{index}" for index in range(len(steps)))
    for name, step in zip(names, steps, strict=True):
        new.add_module(name, step)
    if steps and not isinstance(new, nn.Sequential):
        new.register_forward_hook(_run_steps)
    vars(new)["_normlab_site"] = dataclasses.replace(site, steps=names, formula=None)
    return new.train(old.training)


@torch.no_grad()
def _take_over_values(old: nn.Module, site: Site, new: nn.Module) -> None:
    if isinstance(old, NormalizeScale) != isinstance(new, NormalizeScale):  # Its weight is no norm's scale.
        return
    formula = site.formula
    renamed = {"weight": formula.weight, "bias": formula.bias} if formula else {}
    for name, tensor in itertools.chain(new.named_parameters(), new.named_buffers()):
        source = getattr(old, renamed.get(name) or name, None)
        if isinstance(source, Tensor) and source.shape == tensor.shape:
            tensor.copy_(source + formula.offset if formula and name == "weight" else source)
    weight = getattr(old, renamed.get("weight") or "weight", None)
    if weight is not None and old.state_dict() and not any(each.requires_grad for each in old.parameters()):
        new.requires_grad_(False)


def _steps_after(old: nn.Module, site: Site) -> list[nn.Module]:
    """What the old layer did after normalizing."""
    steps = [old.get_submodule(name) for name in site.steps]
    if isinstance(old, BatchNormBase | OnlineBatchNorm | GroupNorm | InstanceNormBase) and old.activation:
        steps.append(nn.ReLU() if old.activation == "relu" else nn.SiLU())
    if isinstance(old, BatchNormBase) and old.max_pool:
        steps.append(nn.MaxPool2d(2))
    return [each for each in steps if type(each) is not nn.Identity]


def _run_steps(norm: Any, _arguments: object, y: Tensor) -> Tensor:
    for name in norm._normlab_site.steps:
        y = getattr(norm, name)(y)
    return y


def _channels_first(_norm: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    return arguments[0].movedim(-1, 1)


def _channels_last(_norm: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    return arguments[0].movedim(1, -1)


def _back_to_last(_norm: nn.Module, _arguments: object, y: Tensor) -> Tensor:
    return y.movedim(1, -1).contiguous()  # The model may go on with `view`.


def _back_to_first(_norm: nn.Module, _arguments: object, y: Tensor) -> Tensor:
    return y.movedim(-1, 1)
