"""The one score by which an experiment's runs are ranked."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from pydantic import JsonValue

from normlab.comparison.tuning.trials import Values
from normlab.diagnosis.findings import Health
from normlab.records import Jackknife, Results
from normlab.scores.metrics import ACCURACY, Metric


class RunOutcome(Protocol):
    """What a summary reads of a run. The store's rows have it."""

    @property
    def id(self) -> int: ...
    @property
    def status(self) -> str: ...
    @property
    def seed(self) -> int: ...
    @property
    def point(self) -> int | None: ...
    @property
    def parameters(self) -> Mapping[str, JsonValue]: ...
    @property
    def spec(self) -> Mapping[str, Any]: ...
    @property
    def tuned(self) -> Values | None: ...
    @property
    def val_accuracy(self) -> float | None: ...
    @property
    def test_accuracy(self) -> float | None: ...
    @property
    def metric(self) -> Metric | None: ...
    @property
    def score(self) -> float | None: ...
    @property
    def test_score(self) -> float | None: ...
    @property
    def results(self) -> Results | None: ...
    @property
    def jackknife(self) -> Jackknife | None: ...
    @property
    def health(self) -> Health | None: ...
    @property
    def missing(self) -> Sequence[str]: ...


Outcome = TypeVar("Outcome", bound=RunOutcome)


@dataclass(frozen=True)
class Ranking:
    metric: Metric
    scores: Mapping[int, float]
    """The validation score of each run that has one, by its id."""

    @classmethod
    def of(cls, runs: Sequence[RunOutcome]) -> Self:
        """By the runs' own scores."""
        metric = ranking_metric(runs)
        return cls(
            metric, {run.id: run.score for run in runs if run.metric == metric and run.score is not None}
        )

    def best(self, runs: Iterable[Outcome]) -> Outcome | None:
        scored = (run for run in runs if run.id in self.scores)
        return min(scored, key=lambda run: self.metric.sort_key(self.scores[run.id]), default=None)


def ranking_metric(runs: Iterable[RunOutcome]) -> Metric:
    """A sweep's runs share one. Of other runs, the commonest ranks, and those with another have no score."""
    counts = Counter(run.metric for run in runs if run.metric)
    return max(counts, key=counts.__getitem__, default=ACCURACY)


def best_run(runs: Sequence[Outcome], metric: Metric) -> Outcome | None:
    return Ranking.of([run for run in runs if run.metric == metric]).best(runs)
