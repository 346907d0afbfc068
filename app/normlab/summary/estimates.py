"""Means over seeds, with their uncertainty."""

import math
import statistics
import warnings
from collections.abc import Sequence

from normlab.records import Record


class Estimate(Record):
    mean: float | None = None
    """Null until a run has succeeded."""
    std: float | None = None
    """Divides by n − 1. Null for fewer than two runs."""
    ci95: tuple[float, float] | None = None
    """Student's 95% interval for the mean. Null for fewer than two runs."""


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(mean=values[0] if values else None)
    from scipy.special import stdtrit  # Late: the API starts without SciPy.

    mean, std = statistics.mean(values), statistics.stdev(values)
    margin = float(stdtrit(len(values) - 1, 0.975)) * std / math.sqrt(len(values))
    return Estimate(mean=mean, std=std, ci95=(mean - margin, mean + margin))


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float] | None:
    """Welch's 95% interval for mean(first) − mean(second). Null unless each has two values."""
    if min(len(first), len(second)) < 2:
        return None
    from scipy.stats import ttest_ind

    # SciPy warns of lost precision where the seeds of a point agree, which is no fault here.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = ttest_ind(first, second, equal_var=False).confidence_interval(0.95)
    return float(low), float(high)
