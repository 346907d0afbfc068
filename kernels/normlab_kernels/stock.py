"""The layers in stock operators, for whatever cannot see into a kernel.

That is export, TorchScript, `torch.func`, forward mode and second derivatives. Unlike the reference, these
compute in float32 and write to nothing but the running values. TorchScript compiles the batch norm here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from normlab_kernels.backend import BatchNormOptions, RowNormOptions, Running, VectorNormOptions
from normlab_kernels.reference.vector_norm import unit_vectors


def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    mask: Tensor | None = None,
) -> Tensor:
    if options.batch_statistics:
        return output(_standardized(x, running, options, mask), x, weight, residual, bias, options, mask)
    assert running is not None
    # The stock batch_norm folds the mean into the bias, which loses the digits of data with a large mean.
    r = torch.rsqrt(_widened(running.var) + options.eps)
    centred = unpadded(_widened(x), mask) - per_channel(running.mean, x)
    return output(centred, x, r if weight is None else r * weight, residual, bias, options, mask)


def renormalized(
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    running: Running,
    eps: float,
    warmup: int,
) -> tuple[Tensor, Tensor]:
    """The weight and bias with which batch norm gives weight·(h·r + d) + bias, for constant r and d."""
    opened = (running.batches / warmup).clamp(max=1) if warmup > 0 else torch.ones_like(mean)
    inverse, limit = torch.rsqrt(_widened(running.var) + eps), 1 + 2 * opened
    r = (torch.sqrt(variance + eps) * inverse).clamp(1 / limit, limit).to(inverse.dtype)
    d = ((mean - running.mean) * inverse).clamp(-5 * opened, 5 * opened).to(inverse.dtype)
    if weight is not None:
        r, d = r * weight, d * weight
    return r, d if bias is None else d + bias


def moments(x: Tensor, options: BatchNormOptions, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and the variance that normalizes it."""
    _, count, mean, m2 = _centred(x.detach(), options, mask)
    return mean.flatten(), (m2 / (count - options.correction).clamp(min=1)).flatten()


def output(
    values: Tensor,
    x: Tensor,
    scale: Tensor | None,
    residual: Tensor | None,
    bias: Tensor | None,
    options: BatchNormOptions,
    mask: Tensor | None = None,
) -> Tensor:
    """pool(activation(scale·values + bias + residual)), in the dtype of x."""
    y = values if scale is None else values * per_channel(scale, x)
    if bias is not None:
        y = y + per_channel(bias, x)
    if residual is not None:
        y = y + residual
    y = activated(unpadded(y, mask), options).to(x.dtype)
    return torch.max_pool2d(y, 2) if options.max_pool else y


def activated(y: Tensor, options: BatchNormOptions) -> Tensor:
    if options.silu:
        return torch.nn.functional.silu(y)
    return y.relu() if options.relu else y


def unpadded(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else torch.where(mask.unsqueeze(1) != 0, values, 0.0)


def vector_norm(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    values = _widened(x).flatten(1) if options.whole_sample else _widened(x)
    u, _ = unit_vectors(values, options.p, options.eps)
    # A zero vector gives 0 already. This makes its gradient 0 too.
    u = u.masked_fill((values == 0).all(1, keepdim=True), 0).reshape_as(x)
    return (u if weight is None else u * per_channel(weight, x)).to(x.dtype)


def row_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], options: RowNormOptions
) -> Tensor:
    """PyTorch's own operators, which exporters and compilers know."""
    if (weight is not None and weight.dtype != x.dtype) or (bias is not None and bias.dtype != x.dtype):
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight, bias = (None if each is None else each.to(dtype) for each in (weight, bias))
        return row_norm(x.to(dtype), weight, bias, shape, options).to(x.dtype)
    if options.centred:
        return torch.layer_norm(x, shape, weight, bias, options.eps)
    y = torch.rms_norm(x, shape, weight, options.eps)
    return y if bias is None else y + bias


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Made to broadcast against x, if it has only a channel dimension."""
    return values.reshape([-1] + [1] * (x.dim() - 2)) if values.dim() == 1 else values


def _standardized(
    x: Tensor, running: Running | None, options: BatchNormOptions, mask: Tensor | None
) -> Tensor:
    """x normalized by the statistics of each group, which also move the running values."""
    centred, count, mean, m2 = _centred(x, options, mask)
    counted = count > 1
    if running is not None:
        _update(running, counted, mean.detach(), m2.detach() / (count - options.running_correction), options)
    variance = torch.where(counted, m2 / (count - options.correction).clamp(min=1), 1.0)
    return (centred * torch.rsqrt(variance + options.eps)).flatten(0, 1)


def _centred(
    x: Tensor, options: BatchNormOptions, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x − mean as (G, N/G, C, ...), with 0 at padding; then count, mean and M2, made to broadcast."""
    grouped = [options.groups, x.shape[0] // options.groups]
    values = unpadded(_widened(x), mask).unflatten(0, grouped)
    real = unpadded(torch.ones_like(_widened(x[:, :1])), mask).unflatten(0, grouped)
    count = _total(real, 1) * max(options.group_channels, 1)
    # In two steps, because rounding a large mean to float32 takes digits that the result needs.
    rounded_mean = _total(values.detach(), options.group_channels) / count.clamp(min=1)
    shifted = values - rounded_mean * real
    remainder = _total(shifted, options.group_channels) / count.clamp(min=1)
    centred = shifted - remainder * real
    return centred, count, rounded_mean + remainder, _total(centred.square(), options.group_channels)


def _total(values: Tensor, channels: int) -> Tensor:
    over = [1] + list(range(3, values.dim()))  # noqa: RUF005 (TorchScript cannot unpack into a list)
    total = values.sum(over, keepdim=True)
    return total.unflatten(2, [-1, channels]).sum(3).repeat_interleave(channels, 2) if channels > 1 else total


def _update(
    running: Running, counted: Tensor, mean: Tensor, variance: Tensor, options: BatchNormOptions
) -> None:
    mean = (torch.where(counted, mean, 0.0).sum(0) / counted.sum()).flatten()
    variance = (torch.where(counted, variance, 0.0).sum(0) / counted.sum()).flatten()
    batches, momentum = running.batches.add_(counted.any()), options.momentum
    share = 1 / batches.to(mean.dtype) if momentum is None else torch.full_like(mean, momentum)
    new_mean = running.mean + share * (mean - running.mean)
    new_var = running.var + share * (variance - running.var)
    accepted = new_mean.isfinite() & new_var.isfinite()  # not where no group was counted
    running.mean.copy_(new_mean.where(accepted, running.mean))
    running.var.copy_(new_var.where(accepted, running.var))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
