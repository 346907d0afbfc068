"""Replaces a model's norms with another kind. `conversion` keeps what they compute, and this changes it.

`sites` finds out what each norm's place asks of a layer, and `replacements` makes a layer to fit.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from normlab_kernels.conversion import warn_of
from normlab_kernels.swapping.replacements import builder_of, in_place_of, mixes_positions
from normlab_kernels.swapping.sites import Site, site_of

__all__ = ["swap_norms"]


def swap_norms(
    model: nn.Module,
    norm: str | Mapping[str, Any] | Callable[[str, int], nn.Module],
    *,
    only: str | Collection[str] | None = None,
) -> nn.Module:
    """Replace the model's norms, in place, and return it. Make the optimizer afterwards.

    Each new layer takes over the weight, the bias and the statistics that it has a use for, and any
    activation that ran inside the old one. A warning names the norms that are left.

    norm: a name such as "group_norm", options such as {"type": "group_norm", "groups": 32}, or a function
        from a layer's name and its number of channels to a module that takes (N, C, ...).
    only: replace only the norms at or under these names.
    """
    build = builder_of(norm)
    layers = _under(model, [only] if isinstance(only, str) else only)
    sites = {layer: site_of(layer) for layer in set(layers.values())}
    left = {name: site for name, layer in layers.items() if isinstance(site := sites[layer], str)}
    new: dict[nn.Module, nn.Module] = {}  # A layer that the model holds twice stays one layer.
    leaking = {}
    for name, layer in layers.items():
        if isinstance(site := sites[layer], Site) and layer not in new:
            new[layer] = in_place_of(layer, site, *build(name, site), model)
            if site.per_position and mixes_positions(new[layer]):
                leaking[name] = "their statistics cover later tokens too"
    warn_of(left, "swap_norms left these layers as they were")
    if not new:
        raise ValueError(f"swap_norms found no norm to replace in this {type(model).__name__}")
    if any(getattr(each, "is_causal", False) for each in model.modules()):
        warn_of(leaking, "This model is causal, and the new norms let it see what it should predict")

    for name, layer in layers.items():
        if name and layer in new:
            model.set_submodule(name, new[layer])
    _turn_off_fast_paths(model, set(new.values()))
    return new.get(model, model)


def _under(model: nn.Module, prefixes: Collection[str] | None) -> dict[str, nn.Module]:
    layers = dict(model.named_modules(remove_duplicate=False))
    if prefixes is None:
        return layers
    if unknown := [prefix for prefix in prefixes if prefix not in layers]:
        raise ValueError(f"only names {unknown[0]!r}, and the model has no such module")
    chosen = {each for prefix in prefixes for each in layers[prefix].modules()}
    return {name: layer for name, layer in layers.items() if layer in chosen}


def _turn_off_fast_paths(model: nn.Module, new: set[nn.Module]) -> None:
    """In eval mode PyTorch's encoder computes a layer norm from its norms' weights, and never calls them."""
    for each in model.modules():
        if isinstance(each, nn.TransformerEncoderLayer) and new.intersection(each.children()):
            each.activation_relu_or_gelu = 0
        elif isinstance(each, nn.TransformerEncoder) and new.intersection(each.layers.modules()):
            each.use_nested_tensor = False
