"""The online layer in stock operators: each sample is a group, and only the scans are loops."""

import torch
from torch import Tensor

from normlab_kernels.backend import Control, Gradients, OnlineOptions, Running
from normlab_kernels.reference.groups import affine, gradients, grouped, masked, moments_of, output, spread
from normlab_kernels.reference.precision import statistics_dtype, widened


def online_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running: Running,
    options: OnlineOptions,
) -> tuple[Tensor, Tensor]:
    statistics = x.new_zeros((len(x), 2, x.shape[1]), dtype=statistics_dtype(x))
    if x.numel():
        count, means, m2 = moments_of(grouped(x.detach(), len(x)))
        for sample, (mean, variance) in enumerate(zip(means, m2 / count, strict=True)):
            _track(running, mean, variance, options)
            statistics[sample, 0] = running.mean
            statistics[sample, 1] = (widened(running.var) + options.eps).rsqrt()
        running.batches.add_(1)
    return output(affine(_normalized(x, statistics), weight, bias), x, residual, options.relu), statistics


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
    h = _normalized(x, statistics)
    g = masked(grad, y, affine(h, weight, bias), options.relu)
    r = spread(statistics[:, 1])
    dx = g * spread(weight) * r
    if control is not None:
        for sample in range(len(x)):
            q = g[sample] * spread(weight) - options.momentum * spread(widened(control.scale)) * h[sample]
            dx[sample] = q * r[sample] - options.momentum * spread(widened(control.shift))
            _add_if_finite(control.scale, (q * h[sample]).mean((0, 2)))
            _add_if_finite(control.shift, dx[sample].mean((0, 2)))
    return gradients(dx, g, h, x, y)


def _track(running: Running, mean: Tensor, variance: Tensor, options: OnlineOptions) -> None:
    momentum, decay = options.momentum, 1 - options.momentum
    step = mean - running.mean
    new_var = decay * widened(running.var)
    if options.track_variance:
        new_var = new_var + momentum * variance + decay * momentum * step.square()
    new_mean, new_var = (running.mean + momentum * step).to(running.mean.dtype), new_var.to(running.var.dtype)
    accepted = new_mean.isfinite() & new_var.isfinite()
    running.mean.copy_(new_mean.where(accepted, running.mean))
    running.var.copy_(new_var.where(accepted, running.var))


def _add_if_finite(state: Tensor, step: Tensor) -> None:
    moved = (state + step).to(state.dtype)
    state.copy_(torch.where(moved.isfinite(), moved, state))


def _normalized(x: Tensor, statistics: Tensor) -> Tensor:
    return (grouped(x, len(x)) - spread(statistics[:, 0])) * spread(statistics[:, 1])
