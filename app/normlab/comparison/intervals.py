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

from normlab.records import Jackknife
from normlab.scores.metrics import Metric

ERROR_RATE = 0.05
# The error rate of a 68% interval: its margin is one standard error, and more with few seeds.
ONE_SIGMA = math.erfc(1 / math.sqrt(2))
# Seeds are erratic if a typical variant's would spread that widely by chance less often than this.
_ERRATIC_CHANCE = 0.01
# An erratic variant's few seeds can agree by chance, and hide in the pool. So the pool is trusted no further
# than this many variants' own seeds: with 4, such a variant is declared different over 5% of the time.
_POOL_WORTH = 3
# Of a score. A smaller spread is rounding.
_NO_SPREAD = 1e-12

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
    """One sweep point's validation scores: one for each seed or, with `folds`, for each fold."""

    metric: Metric
    seeds: tuple[int, ...]
    scores: Array
    jackknives: Sequence[Jackknife | None]
    folds: int | None = None

    @property
    def covers_samples(self) -> bool:
        """Folds differ in their samples, so that luck is in their spread."""
        return bool(self.folds) or self.left_out is not None

    @cached_property
    def left_out(self) -> Array | None:
        """A row for each seed, and a column for each group of samples. None unless every run has them."""
        rows = [each.scores for each in self.jackknives if each]
        return np.array(rows) if rows and len(rows) == len(self.seeds) and not self.folds else None

    @property
    def resolution(self) -> float:
        """By how much one sample moves a run's score that counts samples."""
        jackknife = next(filter(None, self.jackknives), None)
        return 1 / jackknife.samples if jackknife and self.metric.bounds == (0, 1) else 0.0

    @cached_property
    def seed_variance(self) -> float:
        return float(self.scores.var(ddof=1))

    @property
    def variance_of_mean(self) -> Variance:
        return self.of_mean(self.seed_variance, len(self.seeds) - 1)

    def of_mean(self, variance: float, freedom: int) -> Variance:
        """Folds share training rows, so their mean varies more than it seems (Nadeau and Bengio, 2003)."""
        overlap = 1 / (self.folds - 1) if self.folds else 0
        return Variance(variance * (1 / len(self.seeds) + overlap), freedom)

    def sample_variance(self, left_out: Array | None) -> Variance | None:
        """What the spread of the scores leaves out. A score that counts samples gets two more of them, as in
        Agresti and Coull's interval, since a split with no mistakes proves little."""
        if self.folds:
            count = sum(each.samples for each in self.jackknives if each)
            return Variance(2 * (self.resolution / len(self.seeds)) ** 2, count - 1) if count else None
        if left_out is None:
            return None
        return Variance(_covariance(left_out) + 2 * self.resolution**2, left_out.shape[1] - 1)

    def interval(self) -> tuple[float, float] | None:
        """For the mean score. None without a second seed, or with nothing that varies."""
        if len(self.seeds) < 2:
            return None
        margin = _margin(ERROR_RATE, self.variance_of_mean, self.sample_variance(self.left_out))
        mean = float(self.scores.mean())
        if self.is_rounding(margin):
            return None
        return self.metric.clip(mean - margin), self.metric.clip(mean + margin)

    def is_rounding(self, spread: float) -> bool:
        return spread <= _NO_SPREAD * float(np.abs(self.scores).max())


class Differences:
    """Between the first of some variants and each of the others, all scored on the same samples.

    Two or three seeds say little about their own spread, so the variants pool what they know of it. An
    erratic one, such as a norm that fails in one seed of three, is left out of the pool.
    """

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._first = variants[0]
        paired = [each for each in variants if len(each.seeds) > 1 and each.seeds == self._first.seeds]
        self.erratic = _erratic(paired)
        self._pool = [each for each in paired if each not in self.erratic]

    def margin(self, other: Variant, error_rate: float) -> float | None:
        """Half the width of the interval for the difference of the means.

        None without two seeds of each, or where nothing varies: then the seeds never reached the training.
        """
        first = self._first
        if min(len(first.seeds), len(other.seeds)) < 2:
            return None
        if first.left_out is None or other.left_out is None:
            left_out = None
        elif first.seeds == other.seeds:
            left_out = first.left_out - other.left_out
        else:
            left_out = first.left_out.mean(0, keepdims=True) - other.left_out.mean(0, keepdims=True)
        samples = first.sample_variance(left_out)
        paired = _margin(error_rate, self._paired(other), samples) if first.seeds == other.seeds else 0
        if not first.is_rounding(paired):
            return paired
        unpaired = _margin(error_rate, first.variance_of_mean, other.variance_of_mean, samples)
        return None if first.is_rounding(unpaired) else unpaired

    def _paired(self, other: Variant) -> Variance:
        first, freedom = self._first, len(self._first.seeds) - 1
        own = float((first.scores - other.scores).var(ddof=1))
        if first in self.erratic or other in self.erratic:
            return first.of_mean(own, freedom)
        return first.of_mean(max(own, self._pooled), min(len(self._pool) - 1, _POOL_WORTH) * freedom)

    @cached_property
    def _pooled(self) -> float:
        """Of one seed's difference: what each variant's mean and each seed's leave, as in Tukey's test."""
        scores = np.array([each.scores for each in self._pool])
        residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
        return 2 * float(np.sum(residuals**2)) / ((len(self._pool) - 1) * (len(self._first.seeds) - 1))


def _erratic(variants: Sequence[Variant]) -> set[Variant]:
    if not variants:
        return set()
    from scipy.special import chdtri

    freedom = len(variants[0].seeds) - 1
    typical = max(float(np.median([each.seed_variance for each in variants])), variants[0].resolution ** 2)
    limit = typical * chdtri(freedom, _ERRATIC_CHANCE) / chdtri(freedom, 0.5)
    return {each for each in variants if each.seed_variance > limit}


def _covariance(left_out: Array) -> float:
    """The jackknife's, between seeds: what a sample does to one seed alone is in their spread."""
    seeds, groups = left_out.shape
    centred = left_out - left_out.mean(1, keepdims=True)
    together, alone = float(np.sum(centred.sum(0) ** 2)), float(np.sum(centred**2))
    covariance = (together - alone) / (seeds * (seeds - 1)) if seeds > 1 else alone
    return float(max(covariance, 0) * (groups - 1) / groups)


def _margin(error_rate: float, *variances: Variance | None) -> float:
    return math.hypot(*(each.margin(error_rate) for each in variances if each))
