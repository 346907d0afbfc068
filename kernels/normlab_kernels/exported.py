"""The layers as they are exported: few stock operators, in float32, for any batch size."""

import torch
from torch import Tensor

from normlab_kernels import reference
from normlab_kernels.backend import BatchNormOptions, Running, VectorNormOptions
from normlab_kernels.reference.precision import statistics_dtype
from normlab_kernels.reference.vector_norm import unit_vectors


def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
) -> Tensor:
    if options.batch_statistics or running is None:
        return reference.batch_norm_forward(x, residual, weight, bias, running, options)[0]
    # The stock batch_norm folds the mean into the bias, which loses the digits of data with a large mean.
    scale = torch.rsqrt(running.var + options.eps)
    y = (x - per_channel(running.mean, x)) * per_channel(scale if weight is None else scale * weight, x)
    if bias is not None:
        y = y + per_channel(bias, x)
    if residual is not None:
        y = y + residual
    return (y.relu() if options.relu else y).to(x.dtype)


def vector_norm(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    values = x.to(statistics_dtype(x))
    u, _ = unit_vectors(values.flatten(1) if options.whole_sample else values, options.p, options.eps)
    u = u.reshape_as(x)
    return (u if weight is None else u * per_channel(weight, x)).to(x.dtype)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Made to broadcast against x, if it has only a channel dimension."""
    return values.reshape(-1, *[1] * (x.dim() - 2)) if values.dim() == 1 else values
