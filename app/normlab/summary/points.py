"""Groups an experiment's runs by sweep point, and sums up each point."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from pydantic import Field, JsonValue

from normlab.diagnosis.findings import Health, worst_health
from normlab.metrics import Metric
from normlab.records import FINISHED, Jackknife, Record, Results
from normlab.spec import label_point, label_value
from normlab.summary.estimates import Estimate, estimate
from normlab.summary.intervals import Variant
from normlab.tuning.trials import Trial, Values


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


class SummaryItem(Record):
    parameters: dict[str, JsonValue]
    """This point's value of each swept path."""
    labels: dict[str, str]
    """The same values as short text, such as "group_norm(groups=4)"."""
    label: str
    """The whole point as short text, such as "norm=group_norm(groups=4), batch_size=8"."""
    tuned: Values = Field(default_factory=dict)
    """The value that was found for each tuned path. Empty until the point's trials have ended."""
    trials: list[Trial] = Field(default_factory=list)
    """What was tried, in order. No other field counts them."""
    run_ids: list[int]
    runs: int
    """How many there are, whatever their status. The scores are over those that succeeded."""
    succeeded: int
    failed: int
    cancelled: int
    unfinished: int
    val_score: Estimate
    """Of the summary's `metric`."""
    val_interval: tuple[float, float] | None = None
    """A 95% interval for its mean that covers the luck of the validation samples as well as of the seeds."""
    test_score: Estimate
    val_baseline: float | None
    """What always predicting the commonest class, or the mean, scores."""
    test_baseline: float | None
    val_accuracy: Estimate
    """Whichever metric ranks. Its figures are null for regression."""
    test_accuracy: Estimate
    rank: int | None = None
    """By mean validation score: 1 is the best, and ties share a rank. Null until a run has succeeded."""
    best_run_id: int | None = None
    """The seed with the best validation score."""
    samples_per_second: float | None = None
    """The median of its runs' training speeds."""
    activation_bytes: int | None = None
    """The memory that one training step keeps for its backward pass."""
    health: Health | None = None
    """The worst among its diagnosed runs."""


def paths_of(runs: Iterable[RunOutcome]) -> list[str]:
    """Tracked runs need not all state the same parameters. One that a run leaves out counts as null."""
    return list(dict.fromkeys(path for run in runs for path in run.parameters))


def by_point(runs: Iterable[RunOutcome], paths: list[str]) -> list[list[RunOutcome]]:
    first_seen: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def position(path: str, value: JsonValue) -> tuple[int, float]:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return 0, value
        return 1, first_seen[path].setdefault(json.dumps(value, sort_keys=True), len(first_seen[path]))

    groups = defaultdict(list)
    for run in runs:
        groups[tuple(position(path, run.parameters.get(path)) for path in paths)].append(run)
    return [groups[point] for point in sorted(groups)]


def variant_of(runs: list[RunOutcome], metric: Metric) -> Variant:
    scored = sorted(_scored(runs, metric), key=lambda run: run.seed)
    seeds, scores = tuple(run.seed for run in scored), np.array([run.score for run in scored], float)
    return Variant(metric, seeds, scores, [run.jackknife for run in scored])


def item_of(
    runs: list[RunOutcome], paths: list[str], variant: Variant, trials: Sequence[Trial]
) -> SummaryItem:
    metric, parameters = variant.metric, {path: runs[0].parameters.get(path) for path in paths}
    ended = Counter(run.status for run in runs if run.status in FINISHED)
    best = min(_scored(runs, metric), key=lambda run: metric.sort_key(run.score), default=None)
    results = [run.results for run in runs if run.results]
    return SummaryItem(
        parameters=parameters,
        labels={path: label_value(value) for path, value in parameters.items()},
        label=label_point(parameters),
        tuned=next((run.tuned for run in runs if run.tuned), {}),
        trials=list(trials),
        run_ids=[run.id for run in runs],
        runs=len(runs),
        succeeded=ended["succeeded"],
        failed=ended["failed"],
        cancelled=ended["cancelled"],
        unfinished=len(runs) - ended.total(),
        val_score=estimate(variant.scores.tolist()),
        val_interval=variant.interval(),
        test_score=estimate(_values(runs, "test_score", metric)),
        val_baseline=_baseline(results, "val", metric),
        test_baseline=_baseline(results, "test", metric),
        val_accuracy=estimate(_values(runs, "val_accuracy")),
        test_accuracy=estimate(_values(runs, "test_accuracy")),
        best_run_id=best.id if best else None,
        samples_per_second=statistics.median(each.samples_per_second for each in results)
        if results
        else None,
        activation_bytes=max(filter(None, (each.activation_bytes for each in results)), default=None),
        health=worst_health(run.health for run in runs),
    )


def _scored(runs: list[RunOutcome], metric: Metric) -> list[RunOutcome]:
    return [
        run for run in runs if run.status == "succeeded" and run.metric == metric and run.score is not None
    ]


def _values(runs: list[RunOutcome], name: str, metric: Metric | None = None) -> list[float]:
    """Of the runs that succeeded, and that rank by `metric` if it is given."""
    values = (
        getattr(run, name) for run in runs if run.status == "succeeded" and metric in (None, run.metric)
    )
    return [value for value in values if value is not None]  # A tracked run may have logged none.


def _baseline(results: list[Results], split: str, metric: Metric) -> float | None:
    baselines = (getattr(each.baseline, split) for each in results)
    values = [each[metric.name] for each in baselines if metric.name in each]
    return statistics.mean(values) if values else None
