"""Batch, group and instance norm as passes over channels. Tensors must outlive a job that points at them."""

import ctypes
import functools

import torch
from torch import Tensor

from normlab_kernels.backend import BatchNormOptions, Gradients, Running
from normlab_kernels.cpu import backward, channel_groups, forward, pooling, threads
from normlab_kernels.cpu.jobs import Packer
from normlab_kernels.cpu.plan import Layout, Plan, address, layout_of, plan_for, scratch
from normlab_kernels.cpu.strips import Job
from normlab_kernels.cpu.threads import Launch
from normlab_kernels.geometry import pooled_like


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
    plan, pack, launch = _forward(layout_of(x, mask), options)
    y = pooled_like(x) if options.max_pool else torch.empty_like(x)
    statistics = x.new_empty((options.groups, 3, plan.channels), dtype=torch.float32)
    momentum, running_mean, running_var = options.momentum or 0.0, 0, 0
    if running is not None:
        running_mean, running_var = running.mean.data_ptr(), running.var.data_ptr()
        if options.batch_statistics and _most_values(plan, options, moments, mask) > 1:
            batches = count_batch(running)
            momentum = 1 / batches if options.momentum is None else momentum
    if moments is not None:
        merge = Job(
            *plan.tiling,
            eps=options.eps,
            correction=options.correction,
            running_correction=options.running_correction,
            partials=moments.data_ptr(),
            statistics=statistics.data_ptr(),
            momentum=momentum,
            running_mean=running_mean,
            running_var=running_var,
        )
        plan.combine(merge._replace(splits=len(moments)), forward.batch_statistics)
        launch = launch._replace(reduce=0, combine=0)
    job = pack(
        x.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        scratch(plan.parts * forward.MOMENT_ROWS * plan.channels),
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
    plan, pack, launch = _backward(layout_of(x, mask), options)
    dx, grad_residual, grad_weight, grad_bias = gradients = empty_gradients(x, y, statistics)
    partials_size = plan.parts * backward.SUM_ROWS * plan.channels
    # The coupling's two float32 rows for each group follow the partial sums.
    partials = scratch(partials_size + options.groups * plan.channels)
    coupling = partials + 8 * partials_size if options.batch_statistics else 0
    if sums is not None:
        merge = Job(
            *plan.tiling,
            correction=options.correction,
            values=_total_count(sums[None]),
            partials=sums[1].data_ptr(),
            weight=address(weight),
            statistics=statistics.data_ptr(),
            grad_weight=grad_weight.data_ptr(),
            grad_bias=grad_bias.data_ptr(),
            coupling=coupling,
        )
        plan.combine(merge._replace(splits=1), backward.batch_coupling)
        launch = launch._replace(reduce=0, combine=0)
    # Between the passes, dx can hold g without rounding it, which saves a second sigmoid.
    kept = dx if options.silu and x.dtype is torch.float32 else grad_residual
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
        0 if kept is None else kept.data_ptr(),
        kept is not None and sums is None,
        grad_weight.data_ptr(),
        grad_bias.data_ptr(),
        coupling,
    )
    threads.run(job, launch)
    return gradients


@functools.lru_cache(maxsize=1024)
def _forward(layout: Layout, options: BatchNormOptions) -> tuple[Plan, Packer, Launch]:
    plan, pack = _settled(layout, options, "momentum residual running_mean running_var")
    output = pooling.output if options.max_pool else forward.output
    if not options.batch_statistics:
        return plan, pack, plan.launch(None, forward.stored_statistics, output)
    combine = channel_groups.statistics if options.group_channels else forward.batch_statistics
    return plan, pack, plan.launch(forward.part_moments, combine, output)


@functools.lru_cache(maxsize=1024)
def _backward(layout: Layout, options: BatchNormOptions) -> tuple[Plan, Packer, Launch]:
    plan, pack = _settled(
        layout, options, "grad grad_x grad_residual masked_early grad_weight grad_bias coupling"
    )
    if options.max_pool:
        return plan, pack, plan.launch(pooling.part_sums, backward.batch_coupling, pooling.input_gradient)
    if options.group_channels:
        passes = (
            backward.part_sums,
            channel_groups.coupling,
            backward.input_gradient,
            backward.batch_coupling,
        )
        return plan, pack, plan.launch(*passes)
    return plan, pack, plan.launch(backward.part_sums, backward.batch_coupling, backward.input_gradient)


def _settled(layout: Layout, options: BatchNormOptions, varying: str) -> tuple[Plan, Packer]:
    plan = plan_for(layout, options.groups, options.group_channels)
    names = ("relu", "silu", "group_channels", "eps", "correction", "running_correction")
    return plan, plan.packer(
        f"x mask partials weight bias statistics y {varying}",
        values=plan.values,
        pool_width=layout[0][-1],
        **{name: getattr(options, name) for name in names},
    )


def _most_values(plan: Plan, options: BatchNormOptions, moments: Tensor | None, mask: Tensor | None) -> int:
    """That any group has for one channel."""
    if moments is not None:
        return _total_count(moments)
    return plan.values if mask is None else int(mask.view(options.groups, -1).sum(1).max())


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


def empty_gradients(x: Tensor, y: Tensor | None, statistics: Tensor) -> Gradients:
    channels = x.shape[1]
    residual = None if y is None else torch.empty_like(x)
    return Gradients(
        torch.empty_like(x), residual, statistics.new_empty(channels), statistics.new_empty(channels)
    )


def _total_count(tables: Tensor) -> int:
    return int(sum(tables[:, 0, 0].tolist()))
