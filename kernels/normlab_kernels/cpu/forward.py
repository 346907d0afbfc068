"""The forward passes over channels: moments of each part, statistics of each group, and the output."""

from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.memory import broadcast, load, prefetch, present, store, store_one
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
    accumulate,
    next_step,
    over_strips,
    per_channel,
    through_relu,
    transform_of,
    units_of,
)

MOMENT_ROWS = 3  # count, mean and M2


@over_strips
def _sum_deviations(job: Job, strip: Strip) -> None:
    # Measured from the part's first value, in float64: safe at any mean, and wherever an outlier lies.
    row = strip.part * MOMENT_ROWS
    if not strip.opens_part:
        origin = per_channel(job, strip, job.partials, row)
    elif job.channels_last:
        origin = widen(load(job.x, strip.start, strip.channels))
        store(job.partials, row * job.channels + strip.channel, strip.channels, origin)
    else:
        origin = widen(broadcast(job.x, strip.start))
        store_one(job.partials, row * job.channels + strip.channel, lane(origin, 0))
    sums, squares = doubles(0), doubles(0)
    index, count = strip.start, strip.length
    for _ in range(strip.steps):
        prefetch(job.x, index + job.ahead)
        deviation = widen(load(job.x, index, count)) - origin
        if count < LANES:
            deviation = first_lanes(deviation, count)
        sums, squares = sums + deviation, fma(deviation, deviation, squares)
        index, count = next_step(strip, index, count)
    accumulate(job, strip, row + 1, sums)
    accumulate(job, strip, row + 2, squares)


def part_moments(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _sum_deviations(job, first_channel, end_channel, first_part, end_part)
    for part in range(first_part, end_part):
        first, end = units_of(job, part, job.units)
        values = (end - first) * (1 if job.channels_last else job.positions)
        for channel in range(first_channel, end_channel, LANES):
            index, count = part * MOMENT_ROWS * job.channels + channel, end_channel - channel
            origin, sums, squares = _load_moments(job, index, count)
            offset = sums * (1 / values)
            store(job.partials, index, count, values)
            store(job.partials, index + job.channels, count, origin + offset)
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
        count, means, variances = end_channel - channel, doubles(0), doubles(0)
        for group in range(job.groups):
            values, mean, m2 = group_moments(job, group, channel, count)
            r = 1 / sqrt(m2 * (1 / (values - job.correction)) + job.eps) if values > 1 else doubles(0)
            _store_statistics(job, group, channel, count, mean, r)
            means += mean
            variances += m2 * (1 / (values - job.running_correction))
        if present(job.running_mean):
            old_mean, old_var = load(job.running_mean, channel, count), load(job.running_var, channel, count)
            kept, step = 1 - job.momentum, job.momentum / job.groups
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
def store_output(job: Job, index: int, count: int, normalized: Vector) -> None:
    prefetch(job.y, index + job.ahead)
    if present(job.residual):
        prefetch(job.residual, index + job.ahead)
        normalized += load(job.residual, index, count)
    store(job.y, index, count, through_relu(job, normalized, normalized))


@over_strips
def _normalize(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    index, count = strip.start, strip.length
    for _ in range(strip.steps):
        prefetch(job.x, index + job.ahead)
        deviation = load(job.x, index, count) - transform.mean
        store_output(job, index, count, fma(deviation, transform.scale, transform.shift))
        index, count = next_step(strip, index, count)


def output(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _normalize(job, first_channel, end_channel, first_part, end_part)
