"""Runs layers on signals of unequal lengths. A mask is N×L, and true up to each signal's end."""

from collections.abc import Iterable

from torch import Tensor, nn

from normlab_kernels import BatchNorm1d, GroupNorm
from normlab_kernels.row_norm import SampleRMSNorm


class TakesMask(nn.Module):
    """Its `forward` has the keyword `mask`, and what the padding holds changes no real position."""


def call_masked(layer: nn.Module, x: Tensor, mask: Tensor | None, *more: Tensor) -> Tensor:
    """Any other layer finds zeros in the padding, as a convolution does past the end of a lone signal."""
    keywords = {}
    if mask is not None and x.dim() == 3 and not isinstance(layer, nn.Identity):
        if isinstance(layer, TakesMask | BatchNorm1d | GroupNorm | SampleRMSNorm):
            keywords["mask"] = mask
        else:
            x = x.where(mask[:, None], 0)
    y: Tensor = layer(x, *more, **keywords)
    return y


def run_masked(layers: Iterable[nn.Module], x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output, and its own mask."""
    for layer in layers:
        x = call_masked(layer, x, mask)
        if mask is not None and (shrinks_by := getattr(layer, "shrinks_by", 1)) > 1:
            mask = mask[:, ::shrinks_by]
    return x, mask
