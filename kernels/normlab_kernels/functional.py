"""Chooses the path for a layer's checked arguments: stock operators, compiled, multi-rank or eager."""

import math

import torch
from torch import Tensor

from normlab_kernels import autograd, checks, compiled, ranks, reference, stock
from normlab_kernels.backend import (
    BatchNormOptions,
    Control,
    OnlineOptions,
    RowNormOptions,
    Running,
    VectorNormOptions,
)
from normlab_kernels.buffers import is_half
from normlab_kernels.dispatch import backend_for, is_chosen
from normlab_kernels.geometry import dense, dense_rows, laid_out_like
from normlab_kernels.modes import is_eager, is_exporting, is_recomputing, is_transforming

# Below so many values, a call from Python costs more than our CPU kernels save over PyTorch's own.
SMALL_LAYER_NORM = 2**17
# Our group norm works plane by plane. On smaller planes that costs more than fusing the activation saves.
SMALL_PLANE = 128


def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    group_size: int = 1,
    mask: Tensor | None = None,
) -> Tensor:
    if options.max_pool and (residual is not None or group_size != 1 or not _pools_in_kernel(x)):
        unpooled = options._replace(max_pool=False)
        return torch.max_pool2d(batch_norm(x, residual, weight, bias, running, unpooled, group_size), 2)
    if group_size == 1 and is_eager(x):
        if running is not None and options.batch_statistics and is_recomputing():
            running = None
        if torch.is_grad_enabled():
            return autograd.eager_batch_norm(
                dense(x), residual, weight, bias, running, options, backend_for(x), mask
            )
        x = dense(x)
        residual = None if residual is None else laid_out_like(residual, x)
        return backend_for(x).batch_norm_forward(x, residual, weight, bias, running, options, None, mask)[0]
    if is_exporting():
        if options.batch_statistics:
            # The reference counts values in a tensor, so the recording holds for any batch size.
            return reference.batch_norm_forward(x, residual, weight, bias, running, options, None, mask)[0]
        return stock.batch_norm(x, residual, weight, bias, running, options, mask)
    if group_size != 1:
        # Outside the graph: a compiler may order the collectives differently on ranks whose shapes differ.
        shared = torch.compiler.disable(_across_ranks) if torch.compiler.is_compiling() else _across_ranks
        return shared(x, residual, weight, bias, running, options, group_size, mask)
    backend = _backend(x)
    if backend is not compiled and options.batch_statistics and is_recomputing():
        running = None
    if is_transforming() or mask is not None:
        return stock.batch_norm(x, residual, weight, bias, running, options, mask)
    return autograd.batch_norm(dense(x), residual, weight, bias, running, options, backend, None)


def batch_norm_of_any_state(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    stored: Running | None,
    options: BatchNormOptions,
    group_size: int,
    mask: Tensor | None,
) -> Tensor:
    """For state that PyTorch accepts and a kernel does not: half precision, strides, or no batch counter."""
    checks.check_input(x)
    weight = None if weight is None else checks.checked_parameter("weight", weight, x)
    bias = None if bias is None else checks.checked_parameter("bias", bias, x)
    if stored is None:
        return batch_norm(x, residual, weight, bias, None, options, group_size, mask)
    mean, var = ((each.float() if is_half(each) else each).contiguous() for each in stored[:2])
    batches = x.new_zeros((), dtype=torch.int64) if stored.batches is None else stored.batches.long()
    running = checks.checked_running(mean, var, batches, x)
    y = batch_norm(x, residual, weight, bias, running, options, group_size, mask)
    if options.batch_statistics:
        for buffer, moved in zip(stored, running, strict=True):
            if buffer is not None and buffer is not moved:
                buffer.detach().copy_(moved)
    return y


def renormalized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    options: BatchNormOptions,
    mask: Tensor | None,
    warmup: int,
) -> tuple[Tensor, Tensor]:
    """The weight and bias that make batch norm into batch renormalization."""
    checks.check_input(x, len(running.mean))
    checks.check_device("running_mean", running.mean, x)
    if not is_eager(x):
        mean, variance = stock.moments(x, options, mask)
    elif is_recomputing():
        raise RuntimeError(
            "renorm=True cannot train under activation checkpointing: "
            "the recomputation would correct towards running values that have moved on"
        )
    else:
        count, mean, m2 = backend_for(x).channel_moments(dense(x.detach()), mask)
        variance = m2 / (count - options.correction).clamp(min=1)
    return stock.renormalized(weight, bias, mean, variance, running, options.eps, warmup)


def prefers_stock_group_norm(x: Tensor, activation: str | None) -> bool:
    # In channels-last, PyTorch's loses the variance of data with a large mean.
    if not (x.is_contiguous() and _has_fused_stock_operator(x)):
        return False
    return activation is None or math.prod(x.shape[2:]) < SMALL_PLANE


def online_batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running: Running,
    control: Control | None,
    options: OnlineOptions,
) -> Tensor:
    if is_exporting():
        return reference.online_forward(x, residual, weight, bias, running, options)[0]
    if is_transforming():
        raise RuntimeError(f"torch.func and forward mode cannot be used: {autograd.ONLINE_GRADIENT}")
    backend = _backend(x)
    if backend is compiled:
        return autograd.online_batch_norm(
            dense(x), residual, weight, bias, running, control, options, backend
        )
    if is_recomputing():
        raise RuntimeError(
            "OnlineBatchNorm cannot train under activation checkpointing: "
            "the recomputation would normalize with statistics that have moved on"
        )
    return autograd.eager_online_batch_norm(
        dense(x), residual, weight, bias, running, control, options, backend
    )


def vector_norm(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    """`weight` has a value for each channel, or a dimension for each of a sample's."""
    if is_exporting() or is_transforming():
        return stock.vector_norm(x, weight, options)
    # Where values tie for the largest, the first in memory must be the first in the sample.
    x = x.contiguous() if options.whole_sample and math.isinf(options.p) else dense(x)
    if weight is not None and options.whole_sample:
        weight = stock.per_channel(weight, x).expand(x.shape[1:])
        weight = (weight if x.is_contiguous() else weight.movedim(0, -1)).contiguous().view(-1)
    elif weight is not None and weight.shape != (x.shape[1],):
        if weight.numel() != weight.shape[0]:
            # No kernel weights each position differently.
            return (vector_norm(x.to(weight.dtype), None, options) * weight).to(x.dtype)
        weight = weight.view(-1).expand(x.shape[1]).contiguous()
    backend = _backend(x)
    apply = autograd.vector_norm if backend is compiled else autograd.eager_vector_norm
    return apply(x, weight, options, backend)


def row_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: tuple[int, ...],
    options: RowNormOptions,
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual over its last dimensions, which are `shape`, and that sum. Checks them all."""
    if not is_eager(x) or options.length < 2 or (x.is_cuda and autocast_widens(x)):
        stream = x if residual is None else x + residual
        return stock.row_norm(stream, weight, bias, shape, options), stream
    if residual is not None:
        x, residual = checks.promoted(x, residual)
    checks.check_rows(x, shape := tuple(shape))
    if options.centred and x.numel() < SMALL_LAYER_NORM and _has_fused_stock_operator(x):
        stream = x if residual is None else x + residual
        return stock.row_norm(stream, weight, bias, shape, options), stream
    weight = None if weight is None else checks.checked_columns("weight", weight, shape, x)
    bias = None if bias is None else checks.checked_columns("bias", bias, shape, x)
    if not x.is_contiguous():  # PyTorch's RMS norm keeps the strides, and its layer norm does not
        x = x.contiguous() if options.centred or len(shape) > 1 else dense_rows(x)
    if residual is not None:
        residual = laid_out_like(residual, x)
    if not torch.is_grad_enabled():
        return backend_for(x).row_norm_forward(x, residual, weight, bias, options)[:2]
    result = autograd.eager_row_norm(x, residual, weight, bias, len(shape), options, backend_for(x))
    return (result, x) if residual is None else result


def channel_moments(x: Tensor) -> Tensor:
    """Float64 (3, C), in one pass: each channel's count, mean and sum of squared deviations."""
    return backend_for(x).channel_moments(dense(x))


def _across_ranks(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    group_size: int,
    mask: Tensor | None,
) -> Tensor:
    group = ranks.statistics_group(group_size)
    if group is None:
        return batch_norm(x, residual, weight, bias, running, options, 1, mask)
    if options.groups != 1:
        raise ValueError("ghost_batch_size needs statistics_group_size=1: a ghost batch is local")
    if is_transforming():
        raise RuntimeError("torch.func and forward mode cannot be used with statistics across ranks")
    running = None if is_recomputing() else running
    return ranks.shared_batch_norm(
        dense(x), residual, weight, bias, running, options, backend_for(x), group, mask
    )


def autocast_widens(x: Tensor) -> bool:
    """On CUDA, autocast makes PyTorch's norms answer half precision in float32, and so must ours."""
    return is_half(x) and torch.is_autocast_enabled("cuda")


def _has_fused_stock_operator(x: Tensor) -> bool:
    """Whether PyTorch's layer or group norm may stand in for our kernels, where it is the faster."""
    return x.is_cpu and x.dtype is torch.float32 and not is_chosen()


def _backend(x: Tensor) -> object:
    # A fake tensor has no memory to point a kernel at, and a mode such as make_fx sees only operators.
    if (
        torch.compiler.is_compiling()
        or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or torch._C._len_torch_dispatch_stack()
    ):
        return compiled
    return backend_for(x)


def _pools_in_kernel(x: Tensor) -> bool:
    # A compiled graph takes its back end only when it runs, and not every back end pools.
    if is_exporting() or is_transforming() or _backend(x) is compiled:
        return False
    channels_last = not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
    return channels_last and x.shape[2] % 2 == x.shape[3] % 2 == 0 and backend_for(x).name == "cpu"
