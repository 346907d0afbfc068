"""How the vector norms walk an activation: up to 16 vectors at a time, each with a lane for its norm.

- Where vectors are rows of memory, a bundle's members are walked one after another, 16 values a step.
- Where they are columns (the channels of a planar image), 16 neighbours go together, a channel a step.

Roots and divisions then cost a sixteenth each, which decides the speed of short vectors.
"""

from collections.abc import Callable
from typing import NamedTuple

from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.jobs import Activations, Floats
from normlab_kernels.cpu.memory import broadcast, load, present
from normlab_kernels.cpu.simd import (
    LANES,
    Vector,
    doubles,
    floats,
    is_nan,
    lane,
    lane_max,
    lane_numbers,
    lane_sum,
    narrow,
    where,
)


class Job(NamedTuple):
    outer: int
    length: int
    inner: int
    rows: bool
    bundle_size: int
    bundles: int
    parts: int
    steps: int  # along one vector
    stride: int  # of a step
    ahead: int  # how many values ahead to prefetch

    p: float
    eps: float
    x: Activations
    weight: Floats
    result: Activations  # y, or dx
    grad: Activations = 0
    weight_sums: Floats = 0  # (parts, length) for rows; (parts, length, 16) for columns


class Bundle(NamedTuple):
    start: int
    size: int
    walks: int


class Step(NamedTuple):
    number: int
    at: int  # in the activation
    left: int  # values from there on


@inlined
def bundle_at(job: Job, number: int) -> Bundle:
    if job.rows:
        size = min(job.bundle_size, job.outer - number * job.bundle_size)
        return Bundle(number * job.bundle_size * job.length, size, size)
    sample, within = divmod(number, (job.inner + LANES - 1) // LANES)
    return Bundle(sample * job.length * job.inner + within * LANES, min(LANES, job.inner - within * LANES), 1)


@inlined
def step_of(job: Job, bundle: Bundle, walk: int, number: int) -> Step:
    left = job.length - number * LANES if job.rows else bundle.size
    return Step(number, bundle.start + walk * job.length + number * job.stride, left)


@inlined
def for_walk(job: Job, values: Vector, walk: int) -> Vector:
    """A bundle's float64 value for each vector, lined up with the lanes of one walk."""
    return doubles(lane(values, walk)) if job.rows else values


@inlined
def floats_for_walk(job: Job, values: Vector, walk: int) -> Vector:
    narrowed = narrow(values)
    return floats(lane(narrowed, walk)) if job.rows else narrowed


@inlined
def weighted(job: Job, step: Step, values: Vector) -> Vector:
    if not present(job.weight):
        return values
    if job.rows:
        return values * load(job.weight, step.number * LANES, step.left)
    return values * broadcast(job.weight, step.number)


# Folds a step into the float64 totals: (job, step, totals, a value for each vector) -> totals.
Fold = Callable[[Job, Step, Vector, Vector], Vector]
Reduction = Callable[[Job, Bundle, Vector], Vector]


def summed(fold: Fold) -> Reduction:
    return _reduction(inlined(fold), lane_sum)


def maximized(fold: Fold) -> Reduction:
    """For values that are not negative."""
    return _reduction(inlined(fold), lane_max)


@inlined
def larger(a: Vector, b: Vector) -> Vector:
    return where((a > b) | is_nan(a), a, b)


def _reduction(fold: Fold, across_lanes: Callable[[Vector], float]) -> Reduction:
    @inlined
    def reduce(job: Job, bundle: Bundle, given: Vector) -> Vector:
        results = doubles(0)
        for walk in range(bundle.walks):
            totals, own = doubles(0), for_walk(job, given, walk)
            for number in range(job.steps):
                totals = fold(job, step_of(job, bundle, walk, number), totals, own)
            results = where(lane_numbers() == walk, across_lanes(totals), results) if job.rows else totals
        return results

    return reduce
