"""Vectors divided by their p-norm, in stock operators."""

import math

import torch
from torch import Tensor

from normlab_kernels.backend import VectorNormOptions
from normlab_kernels.geometry import Geometry, Vectors
from normlab_kernels.reference.precision import statistics_dtype, widened


def vector_norm_forward(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    u, _ = unit_vectors(widened(_vectors(x, x, options)), options.p, options.eps)
    return _restored(u if weight is None else u * weight[:, None], x, options)


def vector_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, options: VectorNormOptions
) -> tuple[Tensor, Tensor | None]:
    if not x.numel():
        return torch.empty_like(x), None if weight is None else torch.zeros_like(weight)
    values, g = widened(_vectors(x, x, options)), widened(_vectors(grad, x, options))
    u, norm = unit_vectors(values, options.p, options.eps)
    q = g if weight is None else g * weight[:, None]
    if math.isinf(options.p):
        slope = torch.zeros_like(u).scatter(1, values.abs().argmax(1, keepdim=True), 1)
    else:
        slope = u.abs().pow(options.p - 1).masked_fill(values == 0, 0)
    dx = (q - values.sign() * slope * (q * u).sum(1, keepdim=True)) / norm
    dx = dx.masked_fill((values == 0).all(1, keepdim=True), 0)
    return _restored(dx, x, options), None if weight is None else (g * u).sum((0, 2)).to(statistics_dtype(x))


def unit_vectors(values: Tensor, p: float, eps: float) -> tuple[Tensor, Tensor]:
    """The vectors along dimension 1 divided by their norms, and the norms. Safe in float32 as well."""
    if math.isinf(p):
        largest = values.abs().max(1, keepdim=True).values  # amax would share the gradient among ties
        norm = (largest + eps).masked_fill(largest == 0, 1)
        return values / norm, norm
    largest = values.detach().abs().amax(1, keepdim=True)
    # Measured in this unit, no term of the sum is above 1, and the largest is 1.
    unit = largest.clamp(min=eps ** (1 / p)).masked_fill(largest == 0, 1)
    scaled = values / unit
    powers = _powers(scaled, p).sum(1, keepdim=True)
    if eps:
        powers = powers + eps / unit.pow(p)
    root = powers.masked_fill(largest == 0, 1).pow(1 / p)
    return scaled / root, unit * root


def _powers(values: Tensor, p: float) -> Tensor:
    """|values|ᵖ, written so that autograd finds finite derivatives at 0."""
    if p == 2:
        return values.square()
    zeros = values == 0
    return values.abs().masked_fill(zeros, 1).pow(p).masked_fill(zeros, 0)


def _in_memory_order(tensor: Tensor, x: Tensor) -> Tensor:
    return tensor.movedim(1, -1) if Geometry.of(x).channels_last else tensor


def _vectors(tensor: Tensor, x: Tensor, options: VectorNormOptions) -> Tensor:
    return _in_memory_order(tensor, x).reshape(Vectors.of(x, options.whole_sample))


def _restored(vectors: Tensor, x: Tensor, options: VectorNormOptions) -> Tensor:
    result = torch.empty_like(x)
    _vectors(result, x, options).copy_(vectors)
    return result
