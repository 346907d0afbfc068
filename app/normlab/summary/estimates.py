"""Means over seeds, with their uncertainty."""

import math
import statistics
from collections.abc import Sequence

from normlab.records import Record


class Estimate(Record):
    mean: float | None = None
    """Null until a run has succeeded."""
    std: float | None = None
    """Divides by n − 1. Null for fewer than two runs."""
    ci95: tuple[float, float] | None = None
    """Student's 95% interval for the mean. Null for fewer than two runs."""


def possible_interval(accuracy: Estimate) -> tuple[float, float] | None:
    """Student's interval over a few seeds can reach past what an accuracy can be."""
    return accuracy.ci95 and (max(accuracy.ci95[0], 0.0), min(accuracy.ci95[1], 1.0))


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(mean=values[0] if values else None)
    mean, std = statistics.mean(values), statistics.stdev(values)
    return Estimate(mean=mean, std=std, ci95=_interval(mean, std / math.sqrt(len(values)), len(values) - 1))


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float] | None:
    """Welch's 95% interval for mean(first) − mean(second). Null unless each has two values."""
    if min(len(first), len(second)) < 2:
        return None
    difference = statistics.mean(first) - statistics.mean(second)
    a, b = (statistics.variance(values) / len(values) for values in (first, second))
    if a + b == 0:
        return difference, difference
    share = a / (a + b)
    freedom = 1 / (share**2 / (len(first) - 1) + (1 - share) ** 2 / (len(second) - 1))
    return _interval(difference, math.sqrt(a + b), freedom)


def _interval(centre: float, standard_error: float, degrees_of_freedom: float) -> tuple[float, float]:
    from scipy.special import stdtrit  # Late: the API starts without SciPy.

    margin = float(stdtrit(degrees_of_freedom, 0.975)) * standard_error
    return centre - margin, centre + margin
