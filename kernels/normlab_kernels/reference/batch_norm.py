"""Batch norm in stock operators. Counts are tensors, so that nothing is read back to the host."""

import torch
from torch import Tensor

from normlab_kernels.backend import BatchNormOptions, Gradients, Running
from normlab_kernels.reference.groups import (
    affine,
    gradients,
    grouped,
    masked,
    moments_of,
    output,
    spread,
    total,
)
from normlab_kernels.reference.precision import statistics_dtype, widened


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    moments: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    values = grouped(x, options.groups)
    if options.batch_statistics:
        count, mean, m2 = moments_of(values) if moments is None else _merged(moments)
        r = torch.where(count > 1, (m2 / (count - options.correction) + options.eps).rsqrt(), 0)
        if running is not None:
            _update(running, count[0, 0], mean.detach(), m2.detach(), options)
    else:
        assert running is not None
        mean, r = widened(running.mean)[None], (widened(running.var)[None] + options.eps).rsqrt()
    rounded = mean.to(statistics_dtype(x))
    statistics = torch.stack([rounded, r.to(rounded.dtype), (mean - rounded).to(rounded.dtype)], dim=1)
    h = (values - spread(mean)) * spread(r)
    return output(affine(h, weight, bias), x, residual, options.relu), statistics


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: BatchNormOptions,
    sums: Tensor | None = None,
) -> Gradients:
    h = _normalized(x, statistics)
    g = masked(grad, y, affine(h, weight, bias), options.relu)
    centred = g
    if options.batch_statistics:
        count, sum_g, sum_gh = _sums(g, h) if sums is None else sums
        slope = sum_gh / (count - options.correction).clamp(min=1)
        centred = g - spread(sum_g / count.clamp(min=1)) - h * spread(slope)
    return gradients(affine(centred * spread(statistics[:, 1]), weight, None), g, h, x, y)


def channel_moments(x: Tensor) -> Tensor:
    return torch.cat(moments_of(grouped(x, 1)))


def gradient_sums(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: BatchNormOptions,
) -> Tensor:
    h = _normalized(x, statistics)
    return torch.cat(_sums(masked(grad, y, affine(h, weight, bias), options.relu), h))


def _merged(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    counts, means, m2s = moments.unbind(1)
    count = counts.sum(0, keepdim=True)
    mean = (counts * means).sum(0, keepdim=True) / count.clamp(min=1)
    return count, mean, (m2s + counts * (means - mean).square()).sum(0, keepdim=True)


def _update(running: Running, count: Tensor, mean: Tensor, m2: Tensor, options: BatchNormOptions) -> None:
    momentum = 1 / widened(running.batches + 1) if options.momentum is None else options.momentum
    variance = m2 / (count - options.running_correction)
    new_mean = widened(running.mean).lerp(mean.mean(0), momentum).to(running.mean.dtype)
    new_var = widened(running.var).lerp(variance.mean(0), momentum).to(running.var.dtype)
    accepted = (count > 1) & new_mean.isfinite() & new_var.isfinite()
    running.mean.copy_(new_mean.where(accepted, running.mean))
    running.var.copy_(new_var.where(accepted, running.var))
    running.batches.add_(count > 1)


def _normalized(x: Tensor, statistics: Tensor) -> Tensor:
    mean, r, remainder = statistics.unbind(1)
    return (grouped(x, len(statistics)) - spread(mean) - spread(remainder)) * spread(r)


def _sums(g: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return total(torch.ones_like(g)), total(g), total(g * h)
