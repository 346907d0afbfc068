"""Takes each layer's checked arguments down the right road: export, torch.compile, ranks, or eager."""

import math

import torch
from torch import Tensor

from normlab_kernels import exported
from normlab_kernels.autograd import BatchNormFunction, OnlineFunction, VectorNormFunction
from normlab_kernels.backend import BatchNormOptions, Control, OnlineOptions, Running, VectorNormOptions
from normlab_kernels.dispatch import backend_for, is_exporting
from normlab_kernels.geometry import dense


def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    group_size: int = 1,
) -> Tensor:
    y: Tensor
    pool, options = options.max_pool, options._replace(max_pool=False)
    if is_exporting():
        y = exported.batch_norm(x, residual, weight, bias, running, options)
    else:
        y = BatchNormFunction.apply(dense(x), residual, weight, bias, running, options, backend_for(x))
    return torch.max_pool2d(y, 2) if pool else y


def online_batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running: Running,
    control: Control | None,
    options: OnlineOptions,
) -> Tensor:
    y: Tensor = OnlineFunction.apply(
        dense(x), residual, weight, bias, running, control, options, backend_for(x)
    )
    return y


def vector_norm(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    """`weight` has a value for each channel, or a dimension for each of a sample's."""
    if is_exporting():
        return exported.vector_norm(x, weight, options)
    # Where values tie for the largest, the first in memory must be the first in the sample.
    x = x.contiguous() if options.whole_sample and math.isinf(options.p) else dense(x)
    if weight is not None and options.whole_sample:
        weight = exported.per_channel(weight, x).expand(x.shape[1:])
        weight = (weight if x.is_contiguous() else weight.movedim(0, -1)).contiguous().view(-1)
    elif weight is not None and weight.shape != (x.shape[1],):
        if weight.numel() != weight.shape[0]:
            # No kernel weights each position differently.
            return (vector_norm(x.to(weight.dtype), None, options) * weight).to(x.dtype)
        weight = weight.view(-1).expand(x.shape[1]).contiguous()
    y: Tensor = VectorNormFunction.apply(x, weight, options, backend_for(x))
    return y
