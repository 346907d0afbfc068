"""The passes of layer norm and RMS norm. A few rows go through both steps while they are in the first cache.

The rows of a bundle do not depend on each other, so the root and the division of one overlap with the loads
of the next, which decides the speed of narrow rows. Each step prefetches what the other will use.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from normlab_kernels.cpu import tuning
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.jobs import Activations, Floats
from normlab_kernels.cpu.memory import (
    as_stored,
    broadcast,
    load,
    prefetch,
    prefetch_result,
    present,
    store,
    store_one,
    store_result,
)
from normlab_kernels.cpu.simd import (
    LANES,
    Vector,
    doubles,
    first_lanes,
    floats,
    fma,
    lane,
    lane_sum,
    narrow,
    widen,
)
from normlab_kernels.cpu.variants import specialized


class Job(NamedTuple):
    # From the shape and the options
    rows: int
    length: int
    parts: int
    bundle: int  # rows
    ahead: int  # the values in a bundle
    streams: bool  # the result past the caches
    eps: float
    centred: bool
    rounds_before_weight: bool

    x: Activations = 0
    weight: Floats = 0
    statistics: Floats = 0  # (3, rows)
    result: Activations = 0  # y, or dx
    added: Activations = 0  # the residual, or the gradient of the stream

    # Forward
    stream: Activations = 0  # x + residual, or x itself
    bias: Floats = 0

    # Backward
    grad: Activations = 0
    sums: Floats = 0  # (parts, 2, length): Σgh and Σg
    grad_weight: Floats = 0
    grad_bias: Floats = 0


Sums = tuple[Vector, Vector]
# (job, index in the activation, column, values left, what the caller gave, sums) -> sums
Step = Callable[[Job, int, int, int, Any, Sums], Sums]


def _along_row(step: Step) -> Callable[[Job, int, Any], tuple[float, float]]:
    """Make a step into a walk along a row, which returns the two sums. Only the last step is masked."""
    step = inlined(step)

    @inlined
    def walk(job: Job, row: int, given: Any) -> tuple[float, float]:
        start, column, first, second = row * job.length, 0, 0.0, 0.0
        whole: Any = numba.int64(LANES)  # for a literal, Numba would compile the step a second time
        while column < job.length:
            end, sums = min(column + tuning.ROW_PIECE_VALUES, job.length), (floats(0), floats(0))
            while column + LANES <= end:
                sums = step(job, start + column, column, whole, given, sums)
                column += LANES
            if column < end:
                sums = step(job, start + column, column, min(end - column, LANES - 1), given, sums)
                column = end
            first, second = first + lane_sum(sums[0]), second + lane_sum(sums[1])
        return first, second

    return walk


@inlined
def _rows_of(job: Job, part: int) -> tuple[int, int]:
    return part * job.rows // job.parts, (part + 1) * job.rows // job.parts


@inlined
def _normalizer(job: Job, row: int) -> tuple[Vector, Vector, Vector]:
    """The mean, r and rest of h = ((x − mean) − rest)·r."""
    r = broadcast(job.statistics, job.rows + row)
    return broadcast(job.statistics, row), r, broadcast(job.statistics, 2 * job.rows + row)


@inlined
def _weighted(job: Job, column: int, count: int, values: Vector) -> Vector:
    return values * load(job.weight, column, count) if present(job.weight) else values


@_along_row
def _sum_deviations(job: Job, index: int, _: int, count: int, origin: Vector, sums: Sums) -> Sums:
    prefetch_result(job, job.result, index)
    x = load(job.x, index, count)
    if present(job.added):
        x = as_stored(job.x, x + load(job.added, index, count))
        store(job.stream, index, count, x)
    deviation = x - origin if count >= LANES else first_lanes(x - origin, count)
    return sums[0] + deviation, fma(deviation, deviation, sums[1])


@inlined
def _measure(job: Job, row: int) -> None:
    # Sums about 0 are exact enough unless the mean dwarfs the spread. Then they are taken again, about it.
    origin, again = floats(0), True
    while True:
        total, squares = _sum_deviations(job, row, origin)
        rest = total / job.length if job.centred else 0.0
        variance = squares * (1 / job.length) - rest * rest
        if not (again and rest * rest > 3 * variance):
            break
        origin, again = floats(rest), False
    store_one(job.statistics, row, lane(origin, 0))
    store_one(job.statistics, job.rows + row, 1 / math.sqrt(abs(variance) + job.eps))
    store_one(job.statistics, 2 * job.rows + row, rest)


@_along_row
def _normalize(job: Job, index: int, column: int, count: int, by: Any, sums: Sums) -> Sums:
    prefetch(job.x, index + job.ahead)
    if present(job.added):
        prefetch(job.added, index + job.ahead)
        prefetch(job.stream, index + job.ahead)
    h = (load(job.stream, index, count) - by[0] - by[2]) * by[1]
    y = _weighted(job, column, count, as_stored(job.x, h) if job.rounds_before_weight else h)
    store_result(job, job.result, index, count, y + load(job.bias, column, count) if present(job.bias) else y)
    return sums


@specialized("centred rounds_before_weight added weight bias streams")
def output(job: Job, _first: int, _end: int, first_part: int, end_part: int) -> None:
    first, end = _rows_of(job, first_part)[0], _rows_of(job, end_part - 1)[1]
    while first < end:
        last = min(first + job.bundle, end)
        for row in range(first, last):
            _measure(job, row)
        for row in range(first, last):
            _normalize(job, row, _normalizer(job, row))
        first = last


@_along_row
def _sum_gradients(job: Job, index: int, column: int, count: int, given: Any, sums: Sums) -> Sums:
    by, place = given
    prefetch_result(job, job.result, index)
    g, h = load(job.grad, index, count), (load(job.x, index, count) - by[0] - by[2]) * by[1]
    if present(job.weight):
        store(job.sums, place + column, count, fma(g, h, load(job.sums, place + column, count)))
    if present(job.grad_bias):
        at = place + job.length + column
        store(job.sums, at, count, g + load(job.sums, at, count))
    q = _weighted(job, column, count, g)
    return sums[0] + q, fma(q, h, sums[1])


@_along_row
def _differentiate(job: Job, index: int, column: int, count: int, given: Any, sums: Sums) -> Sums:
    by, offset, slope = given
    prefetch(job.x, index + job.ahead)
    prefetch(job.grad, index + job.ahead)
    q = _weighted(job, column, count, load(job.grad, index, count))
    dx = fma(load(job.x, index, count) - by[0] - by[2], slope, q + offset) * by[1]
    if present(job.added):
        prefetch(job.added, index + job.ahead)
        dx += load(job.added, index, count)
    store_result(job, job.result, index, count, dx)
    return sums


@specialized("centred added weight grad_bias streams")
def input_gradient(job: Job, _first: int, _end: int, first_part: int, end_part: int) -> None:
    share = -1 / job.length
    for part in range(first_part, end_part):
        place = part * 2 * job.length
        for column in range(0, 2 * job.length, LANES):
            store(job.sums, place + column, 2 * job.length - column, 0)
        first, end = _rows_of(job, part)
        for row in range(first, end):
            by = _normalizer(job, row)
            sum_q, sum_qh = _sum_gradients(job, row, (by, place))
            offset = floats(sum_q * share if job.centred else 0.0)
            _differentiate(job, row, (by, offset, by[1] * (sum_qh * share)))


def parameter_gradients(job: Job, _first: int, _end: int, _first_part: int, _end_part: int) -> None:
    for row, gradient in enumerate((job.grad_weight, job.grad_bias)):
        for column in range(0, job.length if present(gradient) else 0, LANES):
            count, total = job.length - column, doubles(0)
            for part in range(job.parts):
                total += widen(load(job.sums, (part * 2 + row) * job.length + column, count))
            store(gradient, column, count, narrow(total))
