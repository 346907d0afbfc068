"""The backward passes over channels: sums of each part, the coupling within each group, and dx."""

from typing import Any

from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.memory import load, prefetch, prefetch_result, present, store, store_result
from normlab_kernels.cpu.powers import sigmoid
from normlab_kernels.cpu.simd import LANES, Vector, doubles, first_lanes, floats, fma, narrow, where, widen
from normlab_kernels.cpu.strips import (
    Job,
    Strip,
    Transform,
    accumulate,
    along_strip,
    group_values,
    over_strips,
    per_channel,
    transform_of,
    unpadded,
)
from normlab_kernels.cpu.variants import specialized

SUM_ROWS = 4  # Σg and Σgh; for the online layer also Σh and Σh²


@inlined
def masked_gradient(job: Job, index: int, count: int, before_relu: Vector) -> Vector:
    prefetch(job.grad, index + job.ahead)
    if job.silu:
        gate = sigmoid(before_relu)
        return load(job.grad, index, count) * fma(before_relu * gate, 1 - gate, gate)
    if not job.relu:
        return load(job.grad, index, count)
    if present(job.y):
        prefetch(job.y, index + job.ahead)
        before_relu = load(job.y, index, count)
    return where(before_relu <= 0, 0, load(job.grad, index, count))


@along_strip
def _sums(job: Job, strip: Strip, step: int, index: int, count: int, by: Transform, sums: Any) -> Any:
    prefetch(job.x, index + job.ahead)
    deviation = load(job.x, index, count) - by.mean
    g = masked_gradient(job, index, count, fma(deviation, by.scale, by.shift))
    deviation, g = unpadded(job, strip, step, count, deviation), unpadded(job, strip, step, count, g)
    if job.masked_early:
        prefetch(job.grad_residual, index + job.ahead)
        store(job.grad_residual, index, count, g)
    if count < LANES:
        deviation = first_lanes(deviation, count)
    sum_g, sum_gd, sum_h, sum_hh = sums
    if job.online:  # where h has no shift
        h = deviation * by.r
        sum_h, sum_hh = sum_h + h, fma(h, h, sum_hh)
    return sum_g + g, fma(g, deviation, sum_gd), sum_h, sum_hh


@over_strips
def _sum_gradients(job: Job, strip: Strip) -> None:
    by, zeros = transform_of(job, strip), (floats(0), floats(0), floats(0), floats(0))
    sum_g, sum_gd, sum_h, sum_hh = _sums(job, strip, by, zeros)
    sum_gh = fma(sum_gd, by.r, sum_g * by.h_shift)
    row = strip.part * SUM_ROWS
    accumulate(job, strip, row, widen(sum_g))
    accumulate(job, strip, row + 1, widen(sum_gh))
    if job.online:
        accumulate(job, strip, row + 2, widen(sum_h))
        accumulate(job, strip, row + 3, widen(sum_hh))


@specialized("channels_last mask online relu silu y masked_early")
def part_sums(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _sum_gradients(job, first_channel, end_channel, first_part, end_part)


@inlined
def group_sum(job: Job, group: int, row: int, channel: int, count: int) -> Vector:
    total = doubles(0)
    for part in range(group * job.splits, (group + 1) * job.splits):
        total += load(job.partials, (part * SUM_ROWS + row) * job.channels + channel, count)
    return total


def merged_sums(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    for channel in range(first_channel, end_channel, LANES):
        count = end_channel - channel
        store(job.merged, channel, count, group_values(job, 0))
        for row in range(2):
            store(
                job.merged, (row + 1) * job.channels + channel, count, group_sum(job, 0, row, channel, count)
            )


def batch_coupling(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    """Also sums the parameters' gradients, which is all that it does for group norm, or in eval mode."""
    for channel in range(first_channel, end_channel, LANES):
        count, grad_weight, grad_bias = end_channel - channel, doubles(0), doubles(0)
        weight = widen(load(job.weight, channel, count)) if present(job.weight) else doubles(1)
        for group in range(job.groups):
            sum_g, sum_gh = group_sum(job, group, 0, channel, count), group_sum(job, group, 1, channel, count)
            grad_weight += sum_gh
            grad_bias += sum_g
            if present(job.coupling) and not job.group_channels:
                values = group_values(job, group)
                scale = weight * widen(load(job.statistics, (group * 3 + 1) * job.channels + channel, count))
                slope = scale * sum_gh * (-1 / max(values - job.correction, 1))
                store_coupling(job, group, channel, count, slope, scale * sum_g * (-1 / max(values, 1)))
        store(job.grad_weight, channel, count, narrow(grad_weight))
        store(job.grad_bias, channel, count, narrow(grad_bias))


@inlined
def store_coupling(job: Job, group: int, channel: int, count: int, slope: Vector, offset: Vector) -> None:
    store(job.coupling, group * 2 * job.channels + channel, count, narrow(slope))
    store(job.coupling, (group * 2 + 1) * job.channels + channel, count, narrow(offset))


@inlined
def coupling_of(job: Job, strip: Strip, transform: Transform) -> tuple[Vector, Vector]:
    """With its slope against x − mean in place of h, which saves the loops two vectors of registers."""
    if not present(job.coupling):
        return floats(0), floats(0)
    slope = per_channel(job, strip, job.coupling, strip.group * 2)
    offset = per_channel(job, strip, job.coupling, strip.group * 2 + 1)
    return slope * transform.r, fma(slope, transform.h_shift, offset)


@inlined
def gradient_at(
    job: Job, transform: Transform, coupling: tuple[Vector, Vector], deviation: Vector, g: Vector
) -> Vector:
    if not present(job.coupling):
        return g * transform.scale  # finite even where x is not
    return fma(g, transform.scale, fma(deviation, coupling[0], coupling[1]))


@along_strip
def _gradients(job: Job, strip: Strip, step: int, index: int, count: int, given: Any, _: None) -> None:
    by, coupling = given
    prefetch(job.x, index + job.ahead)
    prefetch_result(job, job.grad_x, index + job.ahead)
    deviation = load(job.x, index, count) - by.mean
    if job.masked_early:
        prefetch(job.grad_residual, index + job.ahead)
        g = load(job.grad_residual, index, count)
    else:
        g = masked_gradient(job, index, count, fma(deviation, by.scale, by.shift))
        if present(job.y):
            store(job.grad_residual, index, count, unpadded(job, strip, step, count, g))
    dx = gradient_at(job, by, coupling, deviation, g)
    store_result(job, job.grad_x, index, count, unpadded(job, strip, step, count, dx))


@over_strips
def _differentiate(job: Job, strip: Strip) -> None:
    by = transform_of(job, strip)
    _gradients(job, strip, (by, coupling_of(job, strip, by)), None)


@specialized("channels_last mask online relu silu y masked_early coupling streams")
def input_gradient(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _differentiate(job, first_channel, end_channel, first_part, end_part)
