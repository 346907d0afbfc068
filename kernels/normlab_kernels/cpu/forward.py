"""The forward passes over channels: moments of each part, statistics of each group, and the output."""

from typing import Any

from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.memory import (
    broadcast,
    load,
    load_one,
    prefetch,
    prefetch_result,
    present,
    store,
    store_one,
    store_result,
)
from normlab_kernels.cpu.powers import sigmoid
from normlab_kernels.cpu.simd import (
    LANES,
    Vector,
    all_finite,
    doubles,
    first_lanes,
    fma,
    lane,
    narrow,
    sqrt,
    where,
    widen,
)
from normlab_kernels.cpu.strips import (
    Job,
    Strip,
    Transform,
    accumulate,
    along_strip,
    over_strips,
    per_channel,
    positions_of,
    real_values,
    through_relu,
    transform_of,
    unpadded,
)
from normlab_kernels.cpu.variants import specialized

MOMENT_ROWS = 3  # count, mean and M2


@along_strip
def _deviations(job: Job, strip: Strip, step: int, index: int, count: int, origin: Vector, sums: Any) -> Any:
    prefetch(job.x, index + job.ahead)
    deviation = unpadded(job, strip, step, count, widen(load(job.x, index, count)) - origin)
    if count < LANES:
        deviation = first_lanes(deviation, count)
    return sums[0] + deviation, fma(deviation, deviation, sums[1])


@over_strips
def _sum_deviations(job: Job, strip: Strip) -> None:
    row = strip.part * MOMENT_ROWS
    origin = per_channel(job, strip, job.partials, row)
    sums, squares = _deviations(job, strip, origin, (doubles(0), doubles(0)))
    accumulate(job, strip, row + 1, sums)
    accumulate(job, strip, row + 2, squares)


@inlined
def _store_origins(job: Job, first_channel: int, end_channel: int, part: int) -> None:
    """Measuring from the part's first real value, in float64, is safe at any mean and with any outlier."""
    position, end = positions_of(job, part, part + 1)
    while present(job.mask) and position + 1 < end and load_one(job.mask, position) == 0:
        position += 1
    row = part * MOMENT_ROWS * job.channels
    if job.channels_last:
        for channel in range(first_channel, end_channel, LANES):
            origin = load(job.x, position * job.channels + channel, end_channel - channel)
            store(job.partials, row + channel, end_channel - channel, widen(origin))
    else:
        sample, within = divmod(position, job.positions)
        for channel in range(first_channel, end_channel):
            origin = broadcast(job.x, (sample * job.channels + channel) * job.positions + within)
            store_one(job.partials, row + channel, lane(origin, 0))


@specialized("channels_last mask")
def part_moments(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    for part in range(first_part, end_part):
        _store_origins(job, first_channel, end_channel, part)
        _sum_deviations(job, first_channel, end_channel, part, part + 1)
        values = real_values(job, *positions_of(job, part, part + 1))
        for channel in range(first_channel, end_channel, LANES):
            index, count = part * MOMENT_ROWS * job.channels + channel, end_channel - channel
            origin, sums, squares = _load_moments(job, index, count)
            offset = sums * (1 / max(values, 1.0))
            store(job.partials, index, count, values)
            store(job.partials, index + job.channels, count, origin + offset if values else doubles(0))
            store(job.partials, index + 2 * job.channels, count, squares - sums * offset)


@inlined
def _load_moments(job: Job, index: int, count: int) -> tuple[Vector, Vector, Vector]:
    return (
        load(job.partials, index, count),
        load(job.partials, index + job.channels, count),
        load(job.partials, index + 2 * job.channels, count),
    )


@inlined
def group_moments(job: Job, group: int, channel: int, count: int) -> tuple[float, Vector, Vector]:
    """Count, mean and M2 of up to 16 channels, by Chan's merge of the group's parts."""
    total, mean, m2 = 0.0, doubles(0), doubles(0)
    for part in range(group * job.splits, (group + 1) * job.splits):
        counts, part_mean, part_m2 = _load_moments(job, part * MOMENT_ROWS * job.channels + channel, count)
        values = lane(counts, 0)
        if values > 0:
            share, step = values / (total + values), part_mean - mean
            mean, m2, total = (
                mean + step * share,
                m2 + part_m2 + step * step * (total * share),
                total + values,
            )
    return total, mean, m2


def merged_moments(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    for channel in range(first_channel, end_channel, LANES):
        count = end_channel - channel
        values, mean, m2 = group_moments(job, 0, channel, count)
        store(job.merged, channel, count, values)
        store(job.merged, job.channels + channel, count, mean)
        store(job.merged, 2 * job.channels + channel, count, m2)


def batch_statistics(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    for channel in range(first_channel, end_channel, LANES):
        count, counted, means, variances = end_channel - channel, 0, doubles(0), doubles(0)
        for group in range(job.groups):
            values, mean, m2 = group_moments(job, group, channel, count)
            r = 1 / sqrt(m2 * (1 / (values - job.correction)) + job.eps) if values > 1 else doubles(0)
            _store_statistics(job, group, channel, count, mean, r)
            if values > 1:
                counted, means = counted + 1, means + mean
                variances += m2 * (1 / (values - job.running_correction))
        if present(job.running_mean) and counted:
            old_mean, old_var = load(job.running_mean, channel, count), load(job.running_var, channel, count)
            kept, step = 1 - job.momentum, job.momentum / counted
            new_mean = narrow(widen(old_mean) * kept + means * step)
            new_var = narrow(widen(old_var) * kept + variances * step)
            accepted = all_finite(new_mean, new_var)
            store(job.running_mean, channel, count, where(accepted, new_mean, old_mean))
            store(job.running_var, channel, count, where(accepted, new_var, old_var))


def stored_statistics(job: Job, first_channel: int, end_channel: int, _first: int, _end: int) -> None:
    for channel in range(first_channel, end_channel, LANES):
        count = end_channel - channel
        r = 1 / sqrt(widen(load(job.running_var, channel, count)) + job.eps)
        _store_statistics(job, 0, channel, count, widen(load(job.running_mean, channel, count)), r)


@inlined
def _store_statistics(job: Job, group: int, channel: int, count: int, mean: Vector, r: Vector) -> None:
    index, rounded = group * 3 * job.channels + channel, narrow(mean)
    store(job.statistics, index, count, rounded)
    store(job.statistics, index + job.channels, count, narrow(r))
    store(job.statistics, index + 2 * job.channels, count, narrow(mean - widen(rounded)))


@inlined
def activated(job: Job, index: int, count: int, normalized: Vector) -> Vector:
    prefetch_result(job, job.y, index + job.ahead)
    if present(job.residual):
        prefetch(job.residual, index + job.ahead)
        normalized += load(job.residual, index, count)
    return normalized * sigmoid(normalized) if job.silu else through_relu(job, normalized, normalized)


@along_strip
def _outputs(job: Job, strip: Strip, step: int, index: int, count: int, by: Transform, _: None) -> None:
    prefetch(job.x, index + job.ahead)
    y = activated(job, index, count, fma(load(job.x, index, count) - by.mean, by.scale, by.shift))
    store_result(job, job.y, index, count, unpadded(job, strip, step, count, y))


@over_strips
def _normalize(job: Job, strip: Strip) -> None:
    _outputs(job, strip, transform_of(job, strip), None)


@specialized("channels_last mask online relu silu residual streams")
def output(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _normalize(job, first_channel, end_channel, first_part, end_part)
