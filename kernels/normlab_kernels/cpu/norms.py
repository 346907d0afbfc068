"""The passes of the vector norms. p = 2 has its own, which need no powers and compile quickly.

Sums are in float64, where no float32 square overflows or underflows. Other powers could, so they are
taken relative to the vector's largest value.
"""

import math
from collections.abc import Callable

from normlab_kernels.cpu.bundles import (
    Bundle,
    Job,
    Step,
    bundle_at,
    floats_for_walk,
    for_walk,
    larger,
    maximized,
    step_of,
    summed,
    weighted,
)
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.memory import load, prefetch, present, store
from normlab_kernels.cpu.powers import exp2, log2, power
from normlab_kernels.cpu.simd import LANES, Vector, doubles, fma, lane_numbers, narrow, sqrt, where, widen

_HUGE = 2.0**64


@inlined
def _x(job: Job, step: Step) -> Vector:
    prefetch(job.x, step.at + job.ahead)
    return widen(load(job.x, step.at, step.left))


@summed
def _squares(job: Job, step: Step, totals: Vector, _: Vector) -> Vector:
    x = _x(job, step)
    return fma(x, x, totals)


@summed
def _powers(job: Job, step: Step, totals: Vector, inverse_unit: Vector) -> Vector:
    return totals + power(abs(_x(job, step)) * inverse_unit, job.p)


@maximized
def _largest(job: Job, step: Step, totals: Vector, _: Vector) -> Vector:
    return larger(abs(_x(job, step)), totals)


@summed
def _gradient_dot_x(job: Job, step: Step, totals: Vector, _: Vector) -> Vector:
    prefetch(job.grad, step.at + job.ahead)
    q = weighted(job, step, load(job.grad, step.at, step.left))
    return fma(widen(q), widen(load(job.x, step.at, step.left)), totals)


@inlined
def _distance_to_end(job: Job, step: Step) -> Vector:
    return (
        (job.length - step.number * LANES) - lane_numbers() if job.rows else doubles(job.length - step.number)
    )


@maximized
def _first_largest(job: Job, step: Step, totals: Vector, largest: Vector) -> Vector:
    """As its distance to the vector's end."""
    return larger(where(abs(_x(job, step)) == largest, _distance_to_end(job, step), 0), totals)


@inlined
def _euclidean_inverse(job: Job, bundle: Bundle) -> Vector:
    squares = _squares(job, bundle, doubles(0))
    return where(squares == 0, 0, 1 / sqrt(squares + job.eps))


@inlined
def _general_inverse(job: Job, bundle: Bundle) -> Vector:
    largest = _largest(job, bundle, doubles(0))
    if job.p == math.inf:
        return where(largest == 0, 0, 1 / (largest + job.eps))
    log_eps = log2(doubles(job.eps)) if job.eps > 0 else doubles(-math.inf)
    inverse_unit = 1 / larger(largest, exp2(log_eps * (1 / job.p)))
    powers = _powers(job, bundle, inverse_unit) + exp2(fma(log2(inverse_unit), job.p, log_eps))
    return where(largest == 0, 0, inverse_unit * power(powers, -1 / job.p))


@inlined
def _factors(inverse: Vector) -> tuple[Vector, Vector]:
    """Two factors of 1/norm that float32 can hold, even where it cannot hold their product."""
    coarse = where(inverse > _HUGE, _HUGE, where(inverse < 1 / _HUGE, 1 / _HUGE, doubles(1)))
    return coarse, where(inverse > _HUGE, 1 / _HUGE, where(inverse < 1 / _HUGE, _HUGE, doubles(1))) * inverse


@inlined
def _bundles_of(job: Job, part: int) -> range:
    return range(part * job.bundles // job.parts, (part + 1) * job.bundles // job.parts)


@inlined
def _normalize(job: Job, bundle: Bundle, inverse: Vector) -> None:
    factors = _factors(inverse)
    for walk in range(bundle.walks):
        coarse, fine = floats_for_walk(job, factors[0], walk), floats_for_walk(job, factors[1], walk)
        for number in range(job.steps):
            step = step_of(job, bundle, walk, number)
            prefetch(job.result, step.at + job.ahead)
            u = load(job.x, step.at, step.left) * coarse * fine
            store(job.result, step.at, step.left, weighted(job, step, u))


def _differentiation(slope: Callable[[Job, Step, Vector, Vector, Vector], Vector]) -> Callable[..., None]:
    """`slope` gives the norm's derivative, from (job, step, x, u, a value for each vector)."""
    slope = inlined(slope)

    @inlined
    def differentiate(job: Job, part: int, bundle: Bundle, inverse: Vector, given: Vector) -> None:
        factors, dots = _factors(inverse), _gradient_dot_x(job, bundle, inverse) * inverse
        sums = part * job.length * (1 if job.rows else LANES)
        for walk in range(bundle.walks):
            coarse, fine = floats_for_walk(job, factors[0], walk), floats_for_walk(job, factors[1], walk)
            minus_dot, own = 0 - floats_for_walk(job, dots, walk), for_walk(job, given, walk)
            for number in range(job.steps):
                step = step_of(job, bundle, walk, number)
                prefetch(job.result, step.at + job.ahead)
                x, grad = load(job.x, step.at, step.left), load(job.grad, step.at, step.left)
                u = x * coarse * fine
                tangent = fma(slope(job, step, x, u, own), minus_dot, weighted(job, step, grad))
                store(job.result, step.at, step.left, tangent * fine * coarse)
                if present(job.weight):
                    at = sums + number * LANES
                    store(job.weight_sums, at, step.left, fma(grad, u, load(job.weight_sums, at, step.left)))

    return differentiate


@_differentiation
def _differentiate_euclidean(job: Job, step: Step, x: Vector, u: Vector, _: Vector) -> Vector:
    return u


@_differentiation
def _differentiate_general(job: Job, step: Step, x: Vector, u: Vector, given: Vector) -> Vector:
    """Given the first largest value's place for p = ∞, and otherwise 1/norm."""
    if job.p == math.inf:
        size = narrow(where(_distance_to_end(job, step) == given, doubles(1), 0))
    else:
        size = narrow(power(abs(widen(x)) * given, job.p - 1))
    return where(x < 0, 0 - size, size)


def euclidean_output(job: Job, _first: int, _end: int, first_part: int, end_part: int) -> None:
    for part in range(first_part, end_part):
        for number in _bundles_of(job, part):
            bundle = bundle_at(job, number)
            _normalize(job, bundle, _euclidean_inverse(job, bundle))


def general_output(job: Job, _first: int, _end: int, first_part: int, end_part: int) -> None:
    for part in range(first_part, end_part):
        for number in _bundles_of(job, part):
            bundle = bundle_at(job, number)
            _normalize(job, bundle, _general_inverse(job, bundle))


def euclidean_gradient(job: Job, _first: int, _end: int, first_part: int, end_part: int) -> None:
    for part in range(first_part, end_part):
        for number in _bundles_of(job, part):
            bundle = bundle_at(job, number)
            inverse = _euclidean_inverse(job, bundle)
            _differentiate_euclidean(job, part, bundle, inverse, inverse)


def general_gradient(job: Job, _first: int, _end: int, first_part: int, end_part: int) -> None:
    for part in range(first_part, end_part):
        for number in _bundles_of(job, part):
            bundle = bundle_at(job, number)
            given = inverse = _general_inverse(job, bundle)
            if job.p == math.inf:
                given = _first_largest(job, bundle, _largest(job, bundle, inverse))
            _differentiate_general(job, part, bundle, inverse, given)
