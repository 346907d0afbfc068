"""Batch, group and instance norm as passes over channels. Tensors must outlive a job that points at them."""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from normlab_kernels.backend import BatchNormOptions, Gradients, Running
from normlab_kernels.cpu import backward, channel_groups, forward, pooling, threads
from normlab_kernels.cpu.allocation import result_like, scratch
from normlab_kernels.cpu.jobs import Packer, packer
from normlab_kernels.cpu.plan import Layout, Plan, address, layout_of, plan_for
from normlab_kernels.cpu.strips import Job
from normlab_kernels.cpu.threads import Launch
from normlab_kernels.geometry import pooled_like

_BOTH_DIRECTIONS = "x mask partials weight bias statistics y"


class _Settled(NamedTuple):
    """All of a call that follows from its layout and its options."""

    plan: Plan
    pack: Packer
    launch: Launch
    partials: int  # float64 values of scratch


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
    plan, pack, launch, partials = _forward(layout_of(x, mask), options, residual is not None)
    y = pooled_like(x) if options.max_pool else result_like(x)
    statistics = x.new_empty((options.groups, 3, plan.channels), dtype=torch.float32)
    momentum, running_mean, running_var = options.momentum or 0.0, 0, 0
    if running is not None:
        running_mean, running_var = running.mean.data_ptr(), running.var.data_ptr()
        values = plan.values if mask is None and moments is None else _most_values(options, moments, mask)
        if options.batch_statistics and values > 1:
            batches = count_batch(running)
            momentum = 1 / batches if options.momentum is None else momentum
    if moments is not None:
        merge = _job(plan, options)._replace(
            splits=len(moments),
            partials=moments.data_ptr(),
            statistics=statistics.data_ptr(),
            momentum=momentum,
            running_mean=running_mean,
            running_var=running_var,
        )
        plan.combine(merge, forward.batch_statistics)
        launch = launch._replace(reduce=0, combine=0)
    job = pack(
        x.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        scratch(partials),
        0 if weight is None else weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        statistics.data_ptr(),
        y.data_ptr(),
        momentum,
        0 if residual is None else residual.data_ptr(),
        running_mean,
        running_var,
    )
    threads.run(job, launch)
    return y, statistics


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
    plan, pack, launch, size = _backward(layout_of(x, mask), options, y is not None, sums is not None)
    dx, grad_residual = result_like(x), None if y is None else result_like(x)
    grad_weight, grad_bias = statistics.new_empty(plan.channels), statistics.new_empty(plan.channels)
    # The coupling's two float32 rows for each group follow the partial sums.
    partials = scratch(size + options.groups * plan.channels)
    coupling = partials + 8 * size if options.batch_statistics else 0
    if sums is not None:
        merge = _job(plan, options)._replace(
            splits=1,
            values=_total_count(sums[None]),
            partials=sums[1].data_ptr(),
            weight=address(weight),
            statistics=statistics.data_ptr(),
            grad_weight=grad_weight.data_ptr(),
            grad_bias=grad_bias.data_ptr(),
            coupling=coupling,
        )
        plan.combine(merge, backward.batch_coupling)
    job = pack(
        x.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        partials,
        0 if weight is None else weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        statistics.data_ptr(),
        0 if y is None else y.data_ptr(),
        grad.data_ptr(),
        dx.data_ptr(),
        (dx if grad_residual is None else grad_residual).data_ptr(),
        grad_weight.data_ptr(),
        grad_bias.data_ptr(),
        coupling,
    )
    threads.run(job, launch)
    return Gradients(dx, grad_residual, grad_weight, grad_bias)


@functools.lru_cache(maxsize=1024)
def _forward(layout: Layout, options: BatchNormOptions, adds: bool) -> _Settled:
    plan = plan_for(layout, options.groups, options.group_channels)
    job = _job(plan, options)._replace(pool_width=layout[0][-1], mask=layout[3], residual=adds)
    output = pooling.output if options.max_pool else forward.output
    if options.batch_statistics:
        combine = channel_groups.statistics if options.group_channels else forward.batch_statistics
        launch = plan.launch(job, forward.part_moments, combine, output)
    else:
        launch = plan.launch(job, None, forward.stored_statistics, output)
    pack = packer(job, f"{_BOTH_DIRECTIONS} momentum residual running_mean running_var")
    return _Settled(plan, pack, launch, plan.parts * forward.MOMENT_ROWS * plan.channels)


@functools.lru_cache(maxsize=1024)
def _backward(layout: Layout, options: BatchNormOptions, has_y: bool, has_sums: bool) -> _Settled:
    plan = plan_for(layout, options.groups, options.group_channels)
    # Between the passes, dx can hold g without rounding it, which saves a second sigmoid.
    in_dx = options.silu and plan.dtype is torch.float32 and not has_sums
    job = _job(plan, options)._replace(
        pool_width=layout[0][-1],
        streams=plan.streams and not in_dx,
        masked_early=in_dx or (has_y and not has_sums),
        mask=layout[3],
        y=has_y,
        coupling=options.batch_statistics,
    )
    walks = pooling if options.max_pool else backward
    if has_sums:
        launch = plan.launch(job, None, None, walks.input_gradient)
    elif options.group_channels:
        launch = plan.launch(
            job, walks.part_sums, channel_groups.coupling, walks.input_gradient, backward.batch_coupling
        )
    else:
        launch = plan.launch(job, walks.part_sums, backward.batch_coupling, walks.input_gradient)
    pack = packer(job, f"{_BOTH_DIRECTIONS} grad grad_x grad_residual grad_weight grad_bias coupling")
    return _Settled(plan, pack, launch, plan.parts * backward.SUM_ROWS * plan.channels)


def _job(plan: Plan, options: BatchNormOptions) -> Job:
    names = ("relu", "silu", "group_channels", "eps", "correction", "running_correction")
    settled = {name: getattr(options, name) for name in names}
    return Job(*plan.tiling, values=plan.values, streams=plan.streams, **settled)


def _most_values(options: BatchNormOptions, moments: Tensor | None, mask: Tensor | None) -> int:
    """That any group has for one channel, over all ranks and without the padding."""
    if moments is not None:
        return _total_count(moments)
    assert mask is not None
    return int(mask.view(options.groups, -1).sum(1).max())


def channel_moments(x: Tensor, mask: Tensor | None = None) -> Tensor:
    plan = plan_for(layout_of(x, mask), 1)
    partials = scratch(plan.parts * forward.MOMENT_ROWS * plan.channels)
    merged = x.new_empty((forward.MOMENT_ROWS, plan.channels), dtype=torch.float64)
    job = Job(*plan.tiling, x=x.data_ptr(), mask=address(mask), partials=partials, merged=merged.data_ptr())
    plan.run(job, forward.part_moments, forward.merged_moments, None)
    return merged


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
    plan = plan_for(layout_of(x, mask), 1)
    partials = scratch(plan.parts * backward.SUM_ROWS * plan.channels)
    merged = x.new_empty((3, plan.channels), dtype=torch.float64)
    job = Job(
        *plan.tiling,
        x=x.data_ptr(),
        weight=address(weight),
        bias=address(bias),
        statistics=statistics.data_ptr(),
        partials=partials,
        merged=merged.data_ptr(),
        relu=options.relu,
        mask=address(mask),
        y=address(y),
        grad=grad.data_ptr(),
        values=plan.values,
    )
    plan.run(job, backward.part_sums, backward.merged_sums, None)
    return merged


def count_batch(running: Running) -> int:
    """Count one more batch and return the count, in a tenth of the time that an operator takes."""
    batches = ctypes.c_int64.from_address(running.batches.data_ptr())
    batches.value += 1
    return batches.value


def _total_count(tables: Tensor) -> int:
    return int(sum(tables[:, 0, 0].tolist()))
