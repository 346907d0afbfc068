"""How the passes over channels walk an activation, in either layout.

The samples form groups (ghost batches; single samples for group norm and the online layer). Each is cut into
`splits` parts, and each part into strips. For a slice of channels, a strip is a few evenly spaced runs:

- planar: one channel fills all lanes, and a run is a sample's plane, or a piece of a large one;
- channels-last: each lane is a channel, and a run is one vector of one row.

Either way, sums and coefficients stay in registers for the whole strip.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from normlab_kernels.cpu import tuning
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.jobs import Activations, Doubles, Floats
from normlab_kernels.cpu.memory import Address, broadcast, load, present, store, store_one
from normlab_kernels.cpu.simd import LANES, Vector, doubles, floats, lane, lane_sum, where, widen


class Job(NamedTuple):
    # From the shape alone
    channels: int
    positions: int
    channels_last: bool
    groups: int
    splits: int
    units: int  # in a group: rows if channels-last, else samples
    strip_units: int
    strip_pieces: int  # that a plane is cut into
    ahead: int  # how many values ahead to prefetch

    # From the options
    relu: bool = False
    silu: bool = False
    online: bool = False
    group_channels: int = 0
    pool_width: int = 0  # of x, when y is pooled
    eps: float = 0.0
    correction: int = 0
    running_correction: int = 0
    track_variance: bool = False
    streams: bool = False  # y or dx past the caches
    masked_early: bool = False  # the pass that sums writes g to `grad_residual`, and the next one reads it
    values: int = 0  # of one channel in one group, padding included

    # Both directions
    x: Activations = 0
    mask: Floats = 0
    partials: Doubles = 0  # (parts, MOMENT_ROWS or SUM_ROWS, C)
    merged: Doubles = 0  # (3, C): a rank's share of the collective
    weight: Floats = 0
    bias: Floats = 0
    statistics: Floats = 0  # (G, 3, C), or (N, 2, C) if online
    y: Activations = 0  # written going forward; read for the ReLU's mask going back
    momentum: float = 0.0

    # Forward
    residual: Activations = 0
    running_mean: Floats = 0
    running_var: Floats = 0

    # Backward
    grad: Activations = 0
    grad_x: Activations = 0
    grad_residual: Activations = 0
    grad_weight: Floats = 0
    grad_bias: Floats = 0
    coupling: Floats = 0  # (G, 2, C): dx = weight·r·g + row 0·h + row 1
    control_scale: Floats = 0
    control_shift: Floats = 0


class Strip(NamedTuple):
    part: int
    group: int
    opens_part: bool
    start: int  # in the activation
    steps: int  # of one vector each
    length: int  # of a run
    jump: int  # from a run's last vector to the next run
    channel: int
    channels: int
    position: int  # of its start, in the mask. With a mask, a planar strip is one run.


StripWork = Callable[[Job, Strip], None]
# (job, strip, the step's number, index in the activation, values left in the run, given, sums) -> sums
Step = Callable[[Job, Strip, int, int, int, Any, Any], Any]
TileWork = Callable[[Job, int, int, int, int], None]


def over_strips(work: StripWork, shrink: int = 1) -> TileWork:
    """Make work on one strip into work on a tile. `shrink` divides the number of rows."""
    work = inlined(work)

    @inlined
    def over_tile(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
        width, channel_stride = (LANES, 1) if job.channels_last else (1, job.positions)
        stride = job.channels * channel_stride
        for part in range(first_part, end_part):
            first, end = units_of(job, part, job.units // shrink)
            group, unit, piece = part // job.splits, first, 0
            while unit < end:
                runs, offset = min(job.strip_units, end - unit), piece * tuning.PLANAR_STRIP_VALUES
                plane_length = min(job.positions - offset, tuning.PLANAR_STRIP_VALUES)
                vectors = 1 if job.channels_last else (plane_length + LANES - 1) // LANES
                steps, jump, opens = (
                    runs * vectors,
                    stride - (vectors - 1) * LANES,
                    unit == first and piece == 0,
                )
                channel, position = first_channel, unit * channel_stride + offset
                while channel < end_channel:
                    channels = min(width, end_channel - channel)
                    start = unit * stride + channel * channel_stride + offset
                    length = channels if job.channels_last else plane_length
                    work(
                        job,
                        Strip(part, group, opens, start, steps, length, jump, channel, channels, position),
                    )
                    channel += width
                piece += 1
                if piece == job.strip_pieces:
                    unit, piece = unit + runs, 0

    return over_tile


def along_strip(step: Step) -> Callable[[Job, Strip, Any, Any], Any]:
    """Make a step into a walk along a strip, which takes what each step is given, and the sums to start from.

    The loops are cut so that LLVM knows which vectors are whole.
    """
    step = inlined(step)

    @inlined
    def walk(job: Job, strip: Strip, given: Any, sums: Any) -> Any:
        number: Any = numba.int64(0)  # for a literal, Numba would compile the step a second time
        whole: Any = numba.int64(LANES)
        index, count = strip.start, strip.length
        if job.channels_last and count >= LANES:
            while number < strip.steps:
                sums = step(job, strip, number, index, whole, given, sums)
                index, number = index + strip.jump, number + 1
        else:
            while number < strip.steps:
                count = strip.length
                while count >= LANES:
                    sums = step(job, strip, number, index, whole, given, sums)
                    index, count, number = index + LANES, count - LANES, number + 1
                if count > 0:
                    sums = step(job, strip, number, index, min(count, LANES - 1), given, sums)
                    index, number = index + LANES, number + 1
                index += strip.jump - LANES
        return sums

    return walk


@inlined
def units_of(job: Job, part: int, units: int) -> tuple[int, int]:
    """The range of rows or samples in a part, given how many a group has."""
    return part * units // job.splits, (part + 1) * units // job.splits


@inlined
def positions_of(job: Job, first_part: int, end_part: int) -> tuple[int, int]:
    """The range of these parts in the mask."""
    size = 1 if job.channels_last else job.positions
    return units_of(job, first_part, job.units)[0] * size, units_of(job, end_part, job.units)[0] * size


@inlined
def real_values(job: Job, first: int, end: int) -> float:
    """How many of these positions are not padding."""
    if not present(job.mask):
        return float(end - first)
    counts = doubles(0)
    for position in range(first, end, LANES):
        counts += widen(load(job.mask, position, end - position))
    return float(lane_sum(counts))


@inlined
def group_values(job: Job, group: int) -> float:
    if not present(job.mask):
        return float(job.values)
    return real_values(job, group * job.values, (group + 1) * job.values)


@inlined
def unpadded(job: Job, strip: Strip, step: int, count: int, values: Vector) -> Vector:
    if not present(job.mask):
        return values
    if job.channels_last:
        return where(broadcast(job.mask, strip.position + step) > 0, values, 0)
    return where(load(job.mask, strip.position + step * LANES, count) > 0, values, 0)


@inlined
def per_channel(job: Job, strip: Strip, address: Address, row: int) -> Vector:
    """From a table with a column for each channel, lined up with the strip's lanes."""
    index = row * job.channels + strip.channel
    return load(address, index, strip.channels) if job.channels_last else broadcast(address, index)


@inlined
def accumulate(job: Job, strip: Strip, row: int, sums: Vector) -> None:
    """Add a strip's float64 sums to a row of the partial sums."""
    index = row * job.channels + strip.channel
    before = doubles(0) if strip.opens_part else per_channel(job, strip, job.partials, row)
    if job.channels_last:
        store(job.partials, index, strip.channels, before + sums)
    else:
        store_one(job.partials, index, lane(before, 0) + lane_sum(sums))


@inlined
def through_relu(job: Job, gate: Vector, values: Vector) -> Vector:
    """With a ReLU, 0 where `gate` is 0 or less."""
    return where(gate <= 0, 0, values) if job.relu else values


class Transform(NamedTuple):
    """With d = x − mean: h = d·r + h_shift, and the value before the ReLU is d·scale + shift."""

    mean: Vector
    r: Vector
    h_shift: Vector
    scale: Vector
    shift: Vector


@inlined
def transform_of(job: Job, strip: Strip) -> Transform:
    row = strip.group * (2 if job.online else 3)
    mean, r = per_channel(job, strip, job.statistics, row), per_channel(job, strip, job.statistics, row + 1)
    h_shift = floats(0) if job.online else 0 - per_channel(job, strip, job.statistics, row + 2) * r
    weight = per_channel(job, strip, job.weight, 0) if present(job.weight) else floats(1)
    bias = per_channel(job, strip, job.bias, 0) if present(job.bias) else floats(0)
    return Transform(mean, r, h_shift, weight * r, weight * h_shift + bias)
