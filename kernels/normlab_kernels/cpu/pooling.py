"""Batch norm's passes with a 2×2 max pool after them, for channels-last images of even height and width.

They walk the pooled tensor. The backward passes find each window's winner again from x, so neither the
unpooled output nor any index is ever stored.
"""

from functools import partial
from typing import NamedTuple

from normlab_kernels.cpu.backward import SUM_ROWS, coupling_of, gradient_at
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.memory import as_stored, load, prefetch, store
from normlab_kernels.cpu.simd import Vector, floats, fma, is_nan, where, widen
from normlab_kernels.cpu.strips import (
    Job,
    Strip,
    Transform,
    accumulate,
    over_strips,
    through_relu,
    transform_of,
)
from normlab_kernels.cpu.variants import specialized

_over_windows = partial(over_strips, shrink=4)


class Corner(NamedTuple):
    value: Vector  # before the ReLU, rounded as the unfused layer would store it
    deviation: Vector  # x − mean
    number: Vector  # 0 to 3


@inlined
def _first_window(job: Job, strip: Strip) -> tuple[int, int]:
    """Its index in x, and how many windows are left in its row."""
    row, column = divmod(strip.start // job.channels, job.pool_width // 2)
    return 2 * (row * job.pool_width + column) * job.channels + strip.channel, job.pool_width // 2 - column


@inlined
def _next_window(job: Job, window: int, left: int) -> tuple[int, int]:
    if left > 1:
        return window + 2 * job.channels, left - 1
    return window + (job.pool_width + 2) * job.channels, job.pool_width // 2


@inlined
def _corners(job: Job, window: int) -> tuple[int, int, int, int]:
    below = window + job.pool_width * job.channels
    return window, window + job.channels, below, below + job.channels


@inlined
def _candidate(job: Job, strip: Strip, transform: Transform, index: int, number: float) -> Corner:
    prefetch(job.x, index + 4 * job.ahead)
    deviation = load(job.x, index, strip.channels) - transform.mean
    return Corner(
        as_stored(job.x, fma(deviation, transform.scale, transform.shift)), deviation, floats(number)
    )


@inlined
def _better(first: Corner, second: Corner) -> Corner:
    """By PyTorch's rules: a tie goes to the first, and NaN beats everything."""
    wins = (second.value > first.value) | is_nan(second.value)
    return Corner(
        where(wins, second.value, first.value),
        where(wins, second.deviation, first.deviation),
        where(wins, second.number, first.number),
    )


@inlined
def _winner(job: Job, strip: Strip, transform: Transform, window: int) -> Corner:
    a, b, c, d = _corners(job, window)
    top = _better(_candidate(job, strip, transform, a, 0.0), _candidate(job, strip, transform, b, 1.0))
    bottom = _better(_candidate(job, strip, transform, c, 2.0), _candidate(job, strip, transform, d, 3.0))
    return _better(top, bottom)


@inlined
def _pooled_gradient(job: Job, strip: Strip, step: int, best: Vector) -> Vector:
    index = strip.start + step * job.channels
    prefetch(job.grad, index + job.ahead)
    return through_relu(job, best, load(job.grad, index, strip.channels))


@_over_windows
def _normalize(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    window, left = _first_window(job, strip)
    for step in range(strip.steps):
        best, index = _winner(job, strip, transform, window).value, strip.start + step * job.channels
        prefetch(job.y, index + job.ahead)
        store(job.y, index, strip.channels, through_relu(job, best, best))
        window, left = _next_window(job, window, left)


@specialized("channels_last online relu")
def output(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _normalize(job, first_channel, end_channel, first_part, end_part)


@_over_windows
def _sum_gradients(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    window, left = _first_window(job, strip)
    sum_g, sum_gh = floats(0), floats(0)
    for step in range(strip.steps):
        best, deviation, _ = _winner(job, strip, transform, window)
        g = _pooled_gradient(job, strip, step, best)
        sum_g, sum_gh = sum_g + g, fma(g, fma(deviation, transform.r, transform.h_shift), sum_gh)
        window, left = _next_window(job, window, left)
    accumulate(job, strip, strip.part * SUM_ROWS, widen(sum_g))
    accumulate(job, strip, strip.part * SUM_ROWS + 1, widen(sum_gh))


@specialized("channels_last online relu")
def part_sums(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _sum_gradients(job, first_channel, end_channel, first_part, end_part)


@inlined
def _store_gradient(
    job: Job, strip: Strip, transform: Transform, coupling: tuple[Vector, Vector], index: int, g: Vector
) -> None:
    prefetch(job.grad_x, index + 4 * job.ahead)
    deviation = load(job.x, index, strip.channels) - transform.mean
    store(job.grad_x, index, strip.channels, gradient_at(job, transform, coupling, deviation, g))


@_over_windows
def _differentiate(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    coupling = coupling_of(job, strip, transform)
    window, left = _first_window(job, strip)
    for step in range(strip.steps):
        best, _, winner = _winner(job, strip, transform, window)
        g = _pooled_gradient(job, strip, step, best)
        a, b, c, d = _corners(job, window)
        _store_gradient(job, strip, transform, coupling, a, where(winner == 0, g, 0))
        _store_gradient(job, strip, transform, coupling, b, where(winner == 1, g, 0))
        _store_gradient(job, strip, transform, coupling, c, where(winner == 2, g, 0))
        _store_gradient(job, strip, transform, coupling, d, where(winner == 3, g, 0))
        window, left = _next_window(job, window, left)


@specialized("channels_last online relu coupling")
def input_gradient(job: Job, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _differentiate(job, first_channel, end_channel, first_part, end_part)
