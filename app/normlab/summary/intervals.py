"""Intervals that cover two kinds of luck: which seeds were trained, and which samples are in the split.

Each has a margin of its own, from Student's t, and the two add in quadrature. With few seeds, Satterthwaite's
degrees of freedom would give intervals that miss several times as often as they claim.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from normlab.metrics import Metric
from normlab.records import Jackknife

ERROR_RATE = 0.05
# Seeds are erratic if a typical variant's would spread that widely by chance less often than this.
_ERRATIC_CHANCE = 0.01

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Variance:
    """Of a mean, with the degrees of freedom of its estimate."""

    value: float
    freedom: int

    def margin(self, error_rate: float) -> float:
        from scipy.special import stdtrit  # Late: the API starts without SciPy.

        return float(stdtrit(self.freedom, 1 - error_rate / 2)) * math.sqrt(self.value)


@dataclass(frozen=True, eq=False)
class Variant:
    """The validation scores of one sweep point's runs, in the order of their seeds."""

    metric: Metric
    seeds: tuple[int, ...]
    scores: Array
    jackknives: Sequence[Jackknife | None]

    @cached_property
    def left_out(self) -> Array | None:
        """A row for each seed, and a column for each group of samples. None unless every run has them."""
        rows = [each.scores for each in self.jackknives if each]
        return np.array(rows) if rows and len(rows) == len(self.seeds) else None

    @property
    def resolution(self) -> float:
        """By how much one sample moves a score that counts samples."""
        jackknife = next(filter(None, self.jackknives), None)
        return 1 / jackknife.samples if jackknife and self.metric.bounds == (0, 1) else 0.0

    @cached_property
    def seed_variance(self) -> float:
        return float(self.scores.var(ddof=1))

    @property
    def variance_of_mean(self) -> Variance:
        return Variance(self.seed_variance / len(self.seeds), len(self.seeds) - 1)

    def shares_seeds_with(self, other: "Variant") -> bool:
        return self.seeds == other.seeds and len(set(self.seeds)) == len(self.seeds)

    def interval(self) -> tuple[float, float] | None:
        """For the mean score. None without a second seed, or with nothing that varies."""
        if len(self.seeds) < 2:
            return None
        margin = _margin(ERROR_RATE, self.variance_of_mean, _sample_variance(self.left_out, self.resolution))
        mean = float(self.scores.mean())
        return (self.metric.clip(mean - margin), self.metric.clip(mean + margin)) if margin else None


class Differences:
    """Between the first of some variants and each of the others, all scored on the same samples.

    Two or three seeds say little about their own spread, so the variants pool what they know of it. An
    erratic one, such as a norm that fails in one seed of three, is left out of the pool.
    """

    def __init__(self, variants: Sequence[Variant], pairs: int) -> None:
        """The error rate is shared out among `pairs` comparisons, since any variant might have come first."""
        self._first, self._error_rate = variants[0], ERROR_RATE / max(pairs, 1)
        paired = [each for each in variants if len(each.seeds) > 1 and each.shares_seeds_with(self._first)]
        self.erratic = _erratic(paired)
        self._pool = [each for each in paired if each not in self.erratic]

    def margin(self, other: Variant) -> float | None:
        """Half the width of the interval for the difference of the means. None without two seeds of each."""
        first = self._first
        if min(len(first.seeds), len(other.seeds)) < 2:
            return None
        if first.left_out is None or other.left_out is None:
            left_out = None
        elif first.shares_seeds_with(other):
            left_out = first.left_out - other.left_out
        else:
            left_out = first.left_out.mean(0, keepdims=True) - other.left_out.mean(0, keepdims=True)
        samples = _sample_variance(left_out, first.resolution)
        return _margin(self._error_rate, *self._seed_variances(other), samples)

    def _seed_variances(self, other: Variant) -> list[Variance]:
        first, count = self._first, len(self._first.seeds)
        if not first.shares_seeds_with(other):
            return [first.variance_of_mean, other.variance_of_mean]
        own = float((first.scores - other.scores).var(ddof=1)) / count
        if first in self.erratic or other in self.erratic:
            return [Variance(own, count - 1)]
        return [Variance(max(own, self._pooled.value), self._pooled.freedom)]

    @cached_property
    def _pooled(self) -> Variance:
        """What is left once each variant's mean and each seed's are taken out, as in Tukey's test."""
        scores = np.array([each.scores for each in self._pool])
        residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
        variants, seeds = scores.shape
        freedom = (variants - 1) * (seeds - 1)
        return Variance(2 * float(np.sum(residuals**2)) / freedom / seeds, freedom)


def _erratic(variants: Sequence[Variant]) -> set[Variant]:
    if not variants:
        return set()
    from scipy.special import chdtri

    freedom = len(variants[0].seeds) - 1
    typical = max(float(np.median([each.seed_variance for each in variants])), variants[0].resolution ** 2)
    limit = typical * chdtri(freedom, _ERRATIC_CHANCE) / chdtri(freedom, 0.5)
    return {each for each in variants if each.seed_variance > limit}


def _sample_variance(left_out: Array | None, resolution: float) -> Variance | None:
    """The jackknife's covariance between seeds: what a sample does to one seed alone is in their spread."""
    if left_out is None:
        return None
    seeds, groups = left_out.shape
    centred = left_out - left_out.mean(1, keepdims=True)
    together, alone = float(np.sum(centred.sum(0) ** 2)), float(np.sum(centred**2))
    covariance = (together - alone) / (seeds * (seeds - 1)) if seeds > 1 else alone
    # Two more samples, as in Agresti and Coull's interval, since a split with no mistakes proves little.
    return Variance(max(covariance, 0) * (groups - 1) / groups + 2 * resolution**2, groups - 1)


def _margin(error_rate: float, *variances: Variance | None) -> float:
    return math.hypot(*(each.margin(error_rate) for each in variances if each))
