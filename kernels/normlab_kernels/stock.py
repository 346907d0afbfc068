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
) -> Tensor:
    if options.batch_statistics:
        return output(_standardized(x, running, options), x, weight, residual, bias, options)
    assert running is not None
    # The stock batch_norm folds the mean into the bias, which loses the digits of data with a large mean.
    r = torch.rsqrt(_widened(running.var) + options.eps)
    centred = _widened(x) - per_channel(running.mean, x)
    return output(centred, x, r if weight is None else r * weight, residual, bias, options)


def output(
    values: Tensor,
    x: Tensor,
    scale: Tensor | None,
    residual: Tensor | None,
    bias: Tensor | None,
    options: BatchNormOptions,
) -> Tensor:
    """pool(relu(scale·values + bias + residual)), in the dtype of x."""
    y = values if scale is None else values * per_channel(scale, x)
    if bias is not None:
        y = y + per_channel(bias, x)
    if residual is not None:
        y = y + residual
    y = (y.relu() if options.relu else y).to(x.dtype)
    return torch.max_pool2d(y, 2) if options.max_pool else y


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
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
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


def _standardized(x: Tensor, running: Running | None, options: BatchNormOptions) -> Tensor:
    """x normalized by the statistics of each ghost batch, which also move the running values."""
    values = _widened(x).unflatten(0, [options.groups, x.shape[0] // options.groups])
    over = [1] + list(range(3, values.dim()))  # noqa: RUF005 (TorchScript cannot unpack into a list)
    count = x.numel() // (options.groups * x.shape[1])
    # In two steps, because rounding a large mean to float32 takes digits that the result needs.
    rounded_mean: Tensor = values.detach().mean(over, keepdim=True)
    shifted = values - rounded_mean
    remainder = shifted.mean(over, keepdim=True)
    centred: Tensor = shifted - remainder
    if count <= 1:
        return centred.flatten(0, 1)
    m2 = centred.square().sum(over, keepdim=True)
    if running is not None:
        mean, variance = rounded_mean + remainder, m2 / (count - options.running_correction)
        _update(running, mean.detach().mean(0).flatten(), variance.detach().mean(0).flatten(), options)
    return (centred * torch.rsqrt(m2 / (count - options.correction) + options.eps)).flatten(0, 1)


def _update(running: Running, mean: Tensor, variance: Tensor, options: BatchNormOptions) -> None:
    batches, momentum = running.batches.add_(1), options.momentum
    share = 1 / batches.to(mean.dtype) if momentum is None else torch.full_like(mean, momentum)
    new_mean = running.mean + share * (mean - running.mean)
    new_var = running.var + share * (variance - running.var)
    accepted = new_mean.isfinite() & new_var.isfinite()
    running.mean.copy_(new_mean.where(accepted, running.mean))
    running.var.copy_(new_var.where(accepted, running.var))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
