"""Batch norm's passes with a 2×2 max pool after them, for channels-last images of even height and width.

They walk the pooled tensor. The backward passes find each window's winner again from x, so neither the
unpooled output nor any index is ever stored.
"""

from functools import partial
from typing import Any

from normlab_kernels.cpu.backward import SUM_ROWS, coupling_of
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.memory import as_stored, load, prefetch, present, store
from normlab_kernels.cpu.simd import Vector, floats, fma, is_nan, where, widen
from normlab_kernels.cpu.strips import Job, Strip, Transform, accumulate, over_strips, transform_of

_over_windows = partial(over_strips, shrink=4)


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
def _corner(job: Job, window: int, number: int) -> int:
    return window + ((number >> 1) * job.pool_width + (number & 1)) * job.channels


@inlined
def _winner(job: Job, strip: Strip, transform: Transform, window: int) -> tuple[Vector, Vector, Vector]:
    """The window's largest output, that corner's x − mean, and its number. PyTorch's rules for ties and NaN."""
    best, best_deviation, best_number = floats(0), floats(0), floats(0)
    for number in range(4):
        index = _corner(job, window, number)
        prefetch(job.x, index + 4 * job.ahead)
        deviation = load(job.x, index, strip.channels) - transform.mean
        value = as_stored(job.x, fma(deviation, transform.scale, transform.shift))
        if number == 0:
            best, best_deviation = value, deviation
        else:
            wins = (value > best) | is_nan(value)
            best, best_deviation = where(wins, value, best), where(wins, deviation, best_deviation)
            best_number = where(wins, number, best_number)
    return best, best_deviation, best_number


@inlined
def _pooled_gradient(job: Job, strip: Strip, run: int, best: Vector) -> Vector:
    index = strip.start + run * strip.stride
    prefetch(job.grad, index + job.ahead)
    grad = load(job.grad, index, strip.channels)
    return where(best <= 0, 0, grad) if job.relu else grad


@_over_windows
def _normalize(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    window, left = _first_window(job, strip)
    for run in range(strip.runs):
        best, index = _winner(job, strip, transform, window)[0], strip.start + run * strip.stride
        prefetch(job.y, index + job.ahead)
        store(job.y, index, strip.channels, where(best <= 0, 0, best) if job.relu else best)
        window, left = _next_window(job, window, left)


def output(jobs: Any, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _normalize(jobs[0], first_channel, end_channel, first_part, end_part)


@_over_windows
def _sum_gradients(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    window, left = _first_window(job, strip)
    sum_g, sum_gh = floats(0), floats(0)
    for run in range(strip.runs):
        best, deviation, _ = _winner(job, strip, transform, window)
        g = _pooled_gradient(job, strip, run, best)
        sum_g, sum_gh = sum_g + g, fma(g, fma(deviation, transform.r, transform.h_shift), sum_gh)
        window, left = _next_window(job, window, left)
    accumulate(job, strip, strip.part * SUM_ROWS, widen(sum_g))
    accumulate(job, strip, strip.part * SUM_ROWS + 1, widen(sum_gh))


def part_sums(jobs: Any, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _sum_gradients(jobs[0], first_channel, end_channel, first_part, end_part)


@_over_windows
def _differentiate(job: Job, strip: Strip) -> None:
    transform = transform_of(job, strip)
    slope, offset = coupling_of(job, strip)
    window, left = _first_window(job, strip)
    for run in range(strip.runs):
        best, _, winner = _winner(job, strip, transform, window)
        g = _pooled_gradient(job, strip, run, best)
        for number in range(4):
            index = _corner(job, window, number)
            prefetch(job.grad_x, index + 4 * job.ahead)
            h = fma(load(job.x, index, strip.channels) - transform.mean, transform.r, transform.h_shift)
            coupled = fma(h, slope, offset) if present(job.coupling) else offset
            dx = fma(where(winner == number, g, 0), transform.scale, coupled)
            store(job.grad_x, index, strip.channels, dx)
        window, left = _next_window(job, window, left)


def input_gradient(jobs: Any, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _differentiate(jobs[0], first_channel, end_channel, first_part, end_part)
