"""How a variant's score depends on the learning rate, and the range of rates in which it trains."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from normlab.comparison.points import SummaryItem
from normlab.comparison.roles import is_learning_rate
from normlab.records import Record
from normlab.scores.metrics import Metric

# A rate trains if it gets this share of the leader's gain over the baseline.
SHARE_OF_GAIN = 0.8
_FEWEST_RATES = 3


class RatePoint(NamedTuple):
    rate: float
    score: float | None
    """The best at this rate. Null if it only diverged."""
    is_pruned: bool


class RateRange(Record):
    """The rates that were tried around its best one, and got 80% of the leader's gain over the baseline."""

    low: float | None
    high: float | None
    """Both are null if no rate did."""
    tried: list[float]

    @property
    def width(self) -> float:
        """How many times its highest rate is its lowest, or 0 if it has none."""
        return self.high / self.low if self.low and self.high else 0

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return "none"
        low = f"{'≤' * (self.low == self.tried[0])}{self.low:g}"
        high = f"{'≥' * (self.high == self.tried[-1])}{self.high:g}"
        return f"{low} to {high}" if self.low < self.high else f"only {self.low:g}"


def rate_path(item: SummaryItem, chosen: Mapping[str, JsonValue]) -> str | None:
    tried = (path for trial in item.trials[:1] for path in trial.values)
    return next(filter(is_learning_rate, [*tried, *chosen]), None)


def rate_points(
    items: Sequence[SummaryItem], item: SummaryItem, chosen: Mapping[str, JsonValue], metric: Metric
) -> list[RatePoint]:
    """In rising order: from the trials where the rate is tuned, and from the grid where it is swept."""
    if (path := rate_path(item, chosen)) is None:
        return []
    if path in item.parameters:
        shared = {each: label for each, label in item.labels.items() if each not in chosen}
        siblings = (each for each in items if shared.items() <= each.labels.items())
        found = [
            (each.parameters[path], each.val_score.mean, False)
            for each in siblings
            if each.rank or each.failed == each.runs
        ]
    else:
        found = [
            (trial.values[path], trial.score, trial.result.outcome == "pruned")
            for trial in item.trials
            if trial.result
        ]
    points = {
        rate: RatePoint(float(rate), score, is_pruned)
        for rate, score, is_pruned in sorted(found, key=lambda each: metric.sort_key(each[1]), reverse=True)
        if isinstance(rate, int | float) and rate > 0
    }
    return [points[rate] for rate in sorted(points)]


def rate_range(points: Sequence[RatePoint], leader: SummaryItem, metric: Metric) -> RateRange | None:
    """None where that cannot be told, as when a trial was stopped before its score was final."""
    baseline, best = leader.val_baseline, leader.val_score.mean
    if len(points) < _FEWEST_RATES or any(each.is_pruned for each in points):
        return None
    if baseline is None or best is None or not leader.beats_baseline:
        return None

    def trains(point: RatePoint) -> bool:
        enough = SHARE_OF_GAIN * metric.gain(baseline, best)
        return point.score is not None and metric.gain(baseline, point.score) >= enough

    own_best = min(points, key=lambda each: metric.sort_key(each.score))
    stretches = (list(stretch) for does, stretch in itertools.groupby(points, trains) if does)
    rates = next(([each.rate for each in stretch] for stretch in stretches if own_best in stretch), [])
    tried = [each.rate for each in points]
    return RateRange(low=min(rates, default=None), high=max(rates, default=None), tried=tried)
