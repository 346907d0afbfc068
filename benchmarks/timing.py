"""Interleaved medians, so that a change in the machine's speed falls on every contender alike."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping

Step = Callable[[], object]

CORES = len(os.sched_getaffinity(0))
_WARM_UP_CALLS = 3


def interleaved_medians(
    steps: Mapping[str, Step], rounds: int, turn_seconds: float = 0.01, calls: int | None = None
) -> dict[str, float]:
    """Seconds for one call of each step.

    In every round each step has a turn of about `turn_seconds`, and another step goes first. Give `calls`
    where several processes must make the same number.
    """
    for step in steps.values():
        _seconds_per_call(step, _WARM_UP_CALLS)
    counts = {
        name: calls or math.ceil(turn_seconds / _seconds_per_call(step, _WARM_UP_CALLS))
        for name, step in steps.items()
    }
    names = list(steps)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds * len(names)):
        name = names[(turn + turn // len(names)) % len(names)]
        steps[name]()  # brings its own tensors back into the cache
        samples[name].append(_seconds_per_call(steps[name], counts[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _seconds_per_call(step: Step, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls
