"""The online layer's scans over samples, for 16 channels at a time.

For images they stand between the passes that batch norm also uses. A feature vector is its own mean, so
there one pass scans and normalizes.
"""

from normlab_kernels.cpu.backward import SUM_ROWS, group_sum, masked_gradient, store_coupling
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.forward import activated, group_moments
from normlab_kernels.cpu.memory import load, prefetch, present, store
from normlab_kernels.cpu.simd import (
    LANES,
    Vector,
    all_finite,
    doubles,
    floats,
    fma,
    narrow,
    sqrt,
    where,
    widen,
)
from normlab_kernels.cpu.strips import Job, Strip, accumulate, over_strips


@inlined
def _tracked(job: Job, mean: Vector, var: Vector, step: Vector, spread: Vector) -> tuple[Vector, Vector]:
    """The state after a sample whose mean is `step` away. `spread` is its variance times the momentum."""
    new_mean, new_var = fma(step, job.momentum, mean), fma(var, -job.momentum, var)
    if job.track_variance:
        new_var += fma(step * job.momentum, step * (1 - job.momentum), spread)
    accepted = all_finite(new_mean, new_var)
    return where(accepted, new_mean, mean), where(accepted, new_var, var)


@inlined
def _recorded(job: Job, sample: int, channel: int, count: int, mean: Vector, var: Vector) -> Vector:
    index, r = sample * 2 * job.channels + channel, 1 / sqrt(var + job.eps)
    store(job.statistics, index, count, mean)
    store(job.statistics, index + job.channels, count, r)
    return r


@inlined
def _if_finite(new: Vector, old: Vector) -> Vector:
    return where(all_finite(new), new, old)


def image_statistics(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    for channel in range(first_channel, end_channel, LANES):
        count = end_channel - channel
        mean, var = load(job.running_mean, channel, count), load(job.running_var, channel, count)
        for sample in range(job.groups):
            values, sample_mean, m2 = group_moments(job, sample, channel, count)
            step, spread = narrow(sample_mean - widen(mean)), narrow(m2 * (job.momentum / values))
            mean, var = _tracked(job, mean, var, step, spread)
            _recorded(job, sample, channel, count, mean, var)
        store(job.running_mean, channel, count, mean)
        store(job.running_var, channel, count, var)


def image_control(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    for channel in range(first_channel, end_channel, LANES):
        count, grad_weight, grad_bias = end_channel - channel, doubles(0), doubles(0)
        weight = widen(load(job.weight, channel, count))
        scale, shift = load(job.control_scale, channel, count), load(job.control_shift, channel, count)
        for sample in range(job.groups):
            sum_g, sum_gh = (
                group_sum(job, sample, 0, channel, count),
                group_sum(job, sample, 1, channel, count),
            )
            sum_h, sum_hh = (
                group_sum(job, sample, 2, channel, count),
                group_sum(job, sample, 3, channel, count),
            )
            r = widen(load(job.statistics, (sample * 2 + 1) * job.channels + channel, count))
            slope, offset = widen(scale) * -job.momentum, widen(shift) * -job.momentum
            store_coupling(job, sample, channel, count, slope * r, offset)
            mean_qh = fma(slope, sum_hh, weight * sum_gh) * (1 / job.positions)
            mean_dx = fma(slope, sum_h, weight * sum_g) * (r * (1 / job.positions)) + offset
            scale = _if_finite(narrow(widen(scale) + mean_qh), scale)
            shift = _if_finite(narrow(widen(shift) + mean_dx), shift)
            grad_weight += sum_gh
            grad_bias += sum_g
        store(job.control_scale, channel, count, scale)
        store(job.control_shift, channel, count, shift)
        store(job.grad_weight, channel, count, narrow(grad_weight))
        store(job.grad_bias, channel, count, narrow(grad_bias))


@over_strips
def _normalize_features(job: Job, strip: Strip) -> None:
    channel, count, first = strip.channel, strip.channels, strip.start // job.channels
    weight, bias = load(job.weight, channel, count), load(job.bias, channel, count)
    mean, var = load(job.running_mean, channel, count), load(job.running_var, channel, count)
    for sample in range(first, first + strip.steps):
        index = sample * job.channels + channel
        prefetch(job.x, index + job.ahead)
        _prefetch_statistics(job, sample, channel)
        x = load(job.x, index, count)
        mean, var = _tracked(job, mean, var, x - mean, floats(0))
        r = _recorded(job, sample, channel, count, mean, var)
        store(job.y, index, count, activated(job, index, count, fma((x - mean) * r, weight, bias)))
    store(job.running_mean, channel, count, mean)
    store(job.running_var, channel, count, var)


def feature_output(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _normalize_features(job, first_channel, end_channel, first_part, end_part)


@over_strips
def _differentiate_features(job: Job, strip: Strip) -> None:
    channel, count, first = strip.channel, strip.channels, strip.start // job.channels
    weight, bias = load(job.weight, channel, count), load(job.bias, channel, count)
    scale, shift, sum_g, sum_gh = floats(0), floats(0), floats(0), floats(0)
    if present(job.control_scale):
        scale, shift = load(job.control_scale, channel, count), load(job.control_shift, channel, count)
    for sample in range(first, first + strip.steps):
        index = sample * job.channels + channel
        prefetch(job.x, index + job.ahead)
        prefetch(job.grad_x, index + job.ahead)
        _prefetch_statistics(job, sample, channel)
        mean = load(job.statistics, sample * 2 * job.channels + channel, count)
        r = load(job.statistics, (sample * 2 + 1) * job.channels + channel, count)
        h = (load(job.x, index, count) - mean) * r
        g = masked_gradient(job, index, count, fma(h, weight, bias))
        if present(job.grad_residual):
            store(job.grad_residual, index, count, g)
        if present(job.control_scale):
            q = fma(h * -job.momentum, scale, weight * g)
            dx = fma(shift, -job.momentum, q * r)
            scale, shift = _if_finite(fma(q, h, scale), scale), _if_finite(shift + dx, shift)
        else:
            dx = weight * g * r
        store(job.grad_x, index, count, dx)
        sum_g, sum_gh = sum_g + g, fma(g, h, sum_gh)
    if present(job.control_scale):
        store(job.control_scale, channel, count, scale)
        store(job.control_shift, channel, count, shift)
    accumulate(job, strip, strip.part * SUM_ROWS, widen(sum_g))
    accumulate(job, strip, strip.part * SUM_ROWS + 1, widen(sum_gh))


def feature_gradient(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _differentiate_features(job, first_channel, end_channel, first_part, end_part)


@inlined
def _prefetch_statistics(job: Job, sample: int, channel: int) -> None:
    index = sample * 2 * job.channels + channel + 2 * job.ahead
    prefetch(job.statistics, index)
    prefetch(job.statistics, index + job.channels)
