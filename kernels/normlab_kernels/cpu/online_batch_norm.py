"""The online layer as passes over channels."""

import torch
from torch import Tensor

from normlab_kernels.backend import Control, Gradients, OnlineOptions, Running
from normlab_kernels.cpu import backward, forward, scans
from normlab_kernels.cpu.allocation import result_like, scratch
from normlab_kernels.cpu.batch_norm import count_batch
from normlab_kernels.cpu.plan import Plan, address, layout_of, plan_for
from normlab_kernels.cpu.strips import Job


def online_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running: Running,
    options: OnlineOptions,
) -> tuple[Tensor, Tensor]:
    plan, y = _plan(x), result_like(x)
    statistics = weight.new_empty((x.shape[0], 2, plan.channels))
    partials = scratch(plan.parts * forward.MOMENT_ROWS * plan.channels)
    job = Job(
        *plan.tiling,
        x=x.data_ptr(),
        weight=weight.data_ptr(),
        bias=bias.data_ptr(),
        statistics=statistics.data_ptr(),
        partials=partials,
        relu=options.relu,
        y=y.data_ptr(),
        online=True,
        momentum=options.momentum,
        residual=address(residual),
        eps=options.eps,
        running_mean=running.mean.data_ptr(),
        running_var=running.var.data_ptr(),
        track_variance=options.track_variance,
    )
    if job.positions == 1:
        plan.run(job, scans.feature_output, None, None)
    else:
        plan.run(job, forward.part_moments, scans.image_statistics, forward.output)
    count_batch(running)
    return y, statistics


def online_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    control: Control | None,
    options: OnlineOptions,
) -> Gradients:
    plan, residual = _plan(x), None if y is None else result_like(x)
    gradients = Gradients(result_like(x), residual, torch.empty_like(weight), torch.empty_like(bias))
    partials = scratch(plan.parts * backward.SUM_ROWS * plan.channels)
    coupling = None if control is None or _is_features(x) else torch.empty_like(statistics)
    job = Job(
        *plan.tiling,
        x=x.data_ptr(),
        weight=weight.data_ptr(),
        bias=bias.data_ptr(),
        statistics=statistics.data_ptr(),
        partials=partials,
        relu=options.relu,
        y=address(y),
        online=True,
        momentum=options.momentum,
        grad=grad.data_ptr(),
        grad_x=gradients.x.data_ptr(),
        grad_residual=address(gradients.residual),
        masked_early=y is not None,
        grad_weight=gradients.weight.data_ptr(),
        grad_bias=gradients.bias.data_ptr(),
        coupling=address(coupling),
        control_scale=0 if control is None else control.scale.data_ptr(),
        control_shift=0 if control is None else control.shift.data_ptr(),
    )
    if job.positions == 1:
        plan.run(job, scans.feature_gradient, backward.batch_coupling, None)
    else:
        combine = backward.batch_coupling if control is None else scans.image_control
        plan.run(job, backward.part_sums, combine, backward.input_gradient)
    return gradients


def _plan(x: Tensor) -> Plan:
    return plan_for(layout_of(x), 1, whole_groups=True) if _is_features(x) else plan_for(layout_of(x), len(x))


def _is_features(x: Tensor) -> bool:
    return x.numel() == x.shape[0] * x.shape[1]
