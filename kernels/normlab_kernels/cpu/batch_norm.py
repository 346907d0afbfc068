"""Batch norm as passes over channels. A tensor whose address is in a job must outlive the run."""

import ctypes

import torch
from torch import Tensor

from normlab_kernels.backend import BatchNormOptions, Gradients, Running
from normlab_kernels.cpu import backward, forward, pooling
from normlab_kernels.cpu.plan import address, plan_for, scratch
from normlab_kernels.cpu.strips import Job
from normlab_kernels.geometry import pooled_like


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    moments: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    plan = plan_for(x, options.groups)
    y = pooled_like(x) if options.max_pool else torch.empty_like(x)
    statistics = x.new_empty((options.groups, 3, plan.channels), dtype=torch.float32)
    partials = scratch(plan.parts * forward.MOMENT_ROWS * plan.channels)
    momentum = options.momentum
    if options.batch_statistics and running is not None:
        if (plan.values if moments is None else _total_count(moments)) > 1:
            batches = count_batch(running)
            momentum = 1 / batches if momentum is None else momentum
        else:
            running = None
    job = Job(
        *plan.tiling,
        x=x.data_ptr(),
        weight=address(weight),
        bias=address(bias),
        statistics=statistics.data_ptr(),
        partials=partials,
        relu=options.relu,
        y=y.data_ptr(),
        pool_width=x.shape[-1],
        momentum=momentum or 0.0,
        correction=options.correction,
        residual=address(residual),
        eps=options.eps,
        running_mean=0 if running is None else running.mean.data_ptr(),
        running_var=0 if running is None else running.var.data_ptr(),
        running_correction=options.running_correction,
    )
    output = pooling.output if options.max_pool else forward.output
    if not options.batch_statistics:
        plan.run(job, None, forward.stored_statistics, output)
    elif moments is None:
        plan.run(job, forward.part_moments, forward.batch_statistics, output)
    else:
        plan.combine(job._replace(partials=moments.data_ptr(), splits=len(moments)), forward.batch_statistics)
        plan.run(job, None, None, output)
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
) -> Gradients:
    plan = plan_for(x, options.groups)
    gradients = empty_gradients(x, y, statistics)
    partials_size = plan.parts * backward.SUM_ROWS * plan.channels
    # The coupling's two float32 rows for each group follow the partial sums.
    partials = scratch(partials_size + options.groups * plan.channels)
    job = Job(
        *plan.tiling,
        x=x.data_ptr(),
        weight=address(weight),
        bias=address(bias),
        statistics=statistics.data_ptr(),
        partials=partials,
        relu=options.relu,
        y=address(y),
        pool_width=x.shape[-1],
        correction=options.correction,
        grad=grad.data_ptr(),
        grad_x=gradients.x.data_ptr(),
        grad_residual=address(gradients.residual),
        masked_early=y is not None and sums is None,
        grad_weight=gradients.weight.data_ptr(),
        grad_bias=gradients.bias.data_ptr(),
        values=plan.values,
        coupling=partials + 8 * partials_size if options.batch_statistics else 0,
    )
    if sums is not None:
        shared = job._replace(partials=sums[1].data_ptr(), splits=1, values=_total_count(sums[None]))
        plan.combine(shared, backward.batch_coupling)
        plan.run(job, None, None, backward.input_gradient)
    elif options.max_pool:
        plan.run(job, pooling.part_sums, backward.batch_coupling, pooling.input_gradient)
    else:
        plan.run(job, backward.part_sums, backward.batch_coupling, backward.input_gradient)
    return gradients


def channel_moments(x: Tensor) -> Tensor:
    plan = plan_for(x, 1)
    partials = scratch(plan.parts * forward.MOMENT_ROWS * plan.channels)
    merged = x.new_empty((forward.MOMENT_ROWS, plan.channels), dtype=torch.float64)
    job = Job(*plan.tiling, x=x.data_ptr(), partials=partials, merged=merged.data_ptr())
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
) -> Tensor:
    plan = plan_for(x, 1)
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
