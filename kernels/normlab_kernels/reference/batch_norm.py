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
    shared,
    spread,
    total,
    unpadded,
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
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    values = grouped(x, options.groups)
    if options.batch_statistics:
        count, mean, m2 = (
            moments_of(values, mask, options.group_channels) if moments is None else _merged(moments)
        )
        r = torch.where(count > 1, (m2 / (count - options.correction) + options.eps).rsqrt(), 0)
        if running is not None:
            _update(running, count, mean.detach(), m2.detach(), options)
    else:
        assert running is not None
        mean, r = widened(running.mean)[None], (widened(running.var)[None] + options.eps).rsqrt()
    rounded = mean.to(statistics_dtype(x))
    statistics = torch.stack([rounded, r.to(rounded.dtype), (mean - rounded).to(rounded.dtype)], dim=1)
    h = (values - spread(mean)) * spread(r)
    z = affine(h, weight, bias)
    y = output(z * z.sigmoid() if options.silu else z, x, residual, options.relu)
    return y if mask is None else y.masked_fill_(mask.unsqueeze(1) == 0, 0), statistics


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: BatchNormOptions,
    sums: Tensor | None = None,
    mask: Tensor | None = None,
) -> Gradients:
    h = unpadded(_normalized(x, statistics), mask)
    g = _behind_activation(grad, y, affine(h, weight, bias), options, mask)
    q = affine(g, weight, None)
    if options.batch_statistics:
        count, sum_q, sum_qh = _sums(g, h, mask) if sums is None else sums[:, None]
        if weight is not None:
            sum_q, sum_qh = sum_q * weight, sum_qh * weight
        count, sum_q, sum_qh = (shared(each, options.group_channels) for each in (count, sum_q, sum_qh))
        slope = sum_qh / (count - options.correction).clamp(min=1)
        q = q - spread(sum_q / count.clamp(min=1)) - h * spread(slope)
    return gradients(unpadded(q * spread(statistics[:, 1]), mask), g, h, x, y)


def channel_moments(x: Tensor, mask: Tensor | None = None) -> Tensor:
    return torch.cat(moments_of(grouped(x, 1), mask))


def gradient_sums(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: BatchNormOptions,
    mask: Tensor | None = None,
) -> Tensor:
    h = unpadded(_normalized(x, statistics), mask)
    g = _behind_activation(grad, y, affine(h, weight, bias), options, mask)
    return torch.cat(_sums(g, h, mask))


def _merged(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    counts, means, m2s = moments.unbind(1)
    count = counts.sum(0, keepdim=True)
    mean = (counts * means).sum(0, keepdim=True) / count.clamp(min=1)
    return count, mean, (m2s + counts * (means - mean).square()).sum(0, keepdim=True)


def _update(running: Running, count: Tensor, mean: Tensor, m2: Tensor, options: BatchNormOptions) -> None:
    momentum = 1 / widened(running.batches + 1) if options.momentum is None else options.momentum
    counted = count > 1
    mean, variance = (
        each.where(counted, 0).sum(0) / counted.sum(0)
        for each in (mean, m2 / (count - options.running_correction))
    )
    new_mean = widened(running.mean).lerp(mean, momentum).to(running.mean.dtype)
    new_var = widened(running.var).lerp(variance, momentum).to(running.var.dtype)
    accepted = new_mean.isfinite() & new_var.isfinite()  # not where no group was counted
    running.mean.copy_(new_mean.where(accepted, running.mean))
    running.var.copy_(new_var.where(accepted, running.var))
    running.batches.add_(counted.any())


def _behind_activation(
    grad: Tensor, y: Tensor | None, z: Tensor, options: BatchNormOptions, mask: Tensor | None
) -> Tensor:
    g = unpadded(masked(grad, y, z, options.relu), mask)
    return g * z.sigmoid() * (1 + z * (-z).sigmoid()) if options.silu else g


def _normalized(x: Tensor, statistics: Tensor) -> Tensor:
    mean, r, remainder = statistics.unbind(1)
    return (grouped(x, len(statistics)) - spread(mean) - spread(remainder)) * spread(r)


def _sums(g: Tensor, h: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return total(unpadded(torch.ones_like(g), mask)), total(g), total(g * h)
