"""What batch norm and the online layer share, on activations viewed as (G, N/G, C, S).

Values for each group and channel are (G, C).
"""

import math

import torch
from torch import Tensor

from normlab_kernels.backend import Gradients
from normlab_kernels.reference.precision import statistics_dtype, stored_like, widened


def grouped(x: Tensor, groups: int) -> Tensor:
    samples = x.shape[0] // groups if groups else 1
    return widened(x).reshape(groups, samples, x.shape[1], math.prod(x.shape[2:]))


def spread(values: Tensor) -> Tensor:
    """(G, C) or (C,), made to broadcast against a grouped activation."""
    return values[..., None, :, None]


def total(values: Tensor) -> Tensor:
    return values.sum((1, 3))


def unpadded(values: Tensor, mask: Tensor | None) -> Tensor:
    """Grouped values, with 0 at padding."""
    return values if mask is None else values.masked_fill(mask.view_as(values[:, :, :1]) == 0, 0)


def shared(totals: Tensor, channels: int) -> Tensor:
    """Each channel's total replaced by that of the so many neighbours which it shares statistics with."""
    if channels <= 1:
        return totals
    return torch.unflatten(totals, 1, (-1, channels)).sum(2).repeat_interleave(channels, 1)


def moments_of(
    values: Tensor, mask: Tensor | None = None, channels: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Count, mean and M2."""
    count = shared(total(unpadded(torch.ones_like(values), mask)), channels)
    mean = shared(total(unpadded(values, mask)), channels) / count.clamp(min=1)
    return count, mean, shared(total(unpadded(values - spread(mean), mask).square()), channels)


def affine(h: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = h if weight is None else h * spread(weight)
    return scaled if bias is None else scaled + spread(bias)


def output(z: Tensor, x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    y = z.reshape(x.shape)
    if residual is not None:
        y = y + residual
    return stored_like(y.relu() if relu else y, x)


def masked(grad: Tensor, y: Tensor | None, z: Tensor, relu: bool) -> Tensor:
    """The gradient behind the ReLU, grouped. `z` is the ReLU's input, unless `y` is given."""
    g = widened(grad).reshape(z.shape)
    return g.masked_fill((z if y is None else y.reshape(z.shape)) <= 0, 0) if relu else g


def gradients(dx: Tensor, g: Tensor, h: Tensor, x: Tensor, y: Tensor | None) -> Gradients:
    return Gradients(
        x=stored_like(dx.reshape(x.shape), x),
        residual=None if y is None else stored_like(g.reshape(x.shape), x),
        weight=total(g * h).sum(0).to(statistics_dtype(x)),
        bias=total(g).sum(0).to(statistics_dtype(x)),
    )
