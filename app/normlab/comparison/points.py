"""Groups an experiment's runs by sweep point, and sums up each point."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from pydantic import Field, JsonValue

from normlab.comparison.intervals import ERROR_RATE, Variant
from normlab.comparison.ranking import Ranking, RunOutcome
from normlab.comparison.tuning.trials import RAN_TO_AN_END, Trial, Values
from normlab.diagnosis.findings import Health, worst_health
from normlab.records import FINISHED, Record, Results
from normlab.scores.metrics import ACCURACY, Metric
from normlab.spec import label_point, label_value


class Estimate(Record):
    mean: float | None = None
    """Over the seeds. Null until a run has succeeded."""
    std: float | None = None
    """Divides by n − 1. Null for fewer than two seeds."""
    ci95: tuple[float, float] | None = None
    """A 95% interval for the mean, which covers the luck of the samples as well as of the seeds. Only the
    validation score that ranks has one, from two seeds on."""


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
    repeats: int = 0
    """Of the scored runs, those that repeat another's seed. All runs of one seed count as one: their mean."""
    lacking_data: int = 0
    """Of the scored runs, the tracked ones whose records have not all arrived."""
    folds: int | None = None
    """Set where the runs cross-validate."""
    val_samples: int | None = None
    """How many samples the validation scores rest on, over all folds. Null where the runs did not say."""
    test_samples: int | None = None
    val_score: Estimate
    """Of the summary's `metric`."""
    test_score: Estimate
    val_baseline: float | None
    """What always predicting the commonest class, or the mean, scores."""
    test_baseline: float | None
    baseline_name: str | None = None
    """Such as "last value". Null for a constant."""
    beats_baseline: bool | None = None
    """Whether it does on both splits, and on the test split by more than luck. Null without a baseline."""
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

    @property
    def finished_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status in RAN_TO_AN_END]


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


def variant_of(runs: list[RunOutcome], ranking: Ranking) -> Variant:
    seeds = _by_seed(_scored(runs, ranking))
    scores = [statistics.mean(ranking.scores[run.id] for run in same) for same in seeds.values()]
    jackknives = [same[0].jackknife for same in seeds.values()]
    return Variant(ranking.metric, tuple(seeds), np.array(scores, float), jackknives, _folds(runs[0]))


def item_of(
    runs: list[RunOutcome], paths: list[str], variant: Variant, ranking: Ranking, trials: Sequence[Trial]
) -> SummaryItem:
    metric, parameters = ranking.metric, {path: runs[0].parameters.get(path) for path in paths}
    ended = Counter(run.status for run in runs if run.status in FINISHED)
    succeeded, scored = [run for run in runs if run.status == "succeeded"], _scored(runs, ranking)
    best = ranking.best(scored)
    results = [run.results for run in succeeded if run.results]
    val_score = _estimate(variant.scores.tolist(), variant.interval())
    item = SummaryItem(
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
        repeats=len(scored) - len({run.seed for run in scored}),
        lacking_data=sum(bool(run.missing) for run in scored),
        folds=variant.folds,
        val_samples=_val_samples(scored),
        test_samples=next((each.test_samples for each in results), None),
        val_score=val_score,
        test_score=_over_seeds(succeeded, lambda run: run.test_score if run.metric == metric else None),
        val_baseline=_baseline(results, "val", metric),
        test_baseline=_baseline(results, "test", metric),
        baseline_name=results[0].baseline_name if results else None,
        val_accuracy=val_score
        if metric == ACCURACY
        else _over_seeds(succeeded, lambda run: run.val_accuracy),
        test_accuracy=_over_seeds(succeeded, lambda run: run.test_accuracy),
        best_run_id=best.id if best else None,
        samples_per_second=statistics.median(each.samples_per_second for each in results)
        if results
        else None,
        activation_bytes=max(filter(None, (each.activation_bytes for each in results)), default=None),
        health=worst_health(run.health for run in runs),
    )
    item.beats_baseline = _beats_baseline(item, results, metric)
    return item


def _scored(runs: list[RunOutcome], ranking: Ranking) -> list[RunOutcome]:
    return [run for run in runs if run.status == "succeeded" and run.id in ranking.scores]


def _folds(run: RunOutcome) -> int | None:
    folds: int | None = run.spec.get("training", {}).get("folds")
    return folds


def _by_seed(runs: Iterable[RunOutcome]) -> dict[int, list[RunOutcome]]:
    """Runs that repeat a seed, or a fold, repeat its luck."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.seed % folds if (folds := _folds(run)) else run.seed].append(run)
    return dict(sorted(groups.items()))


def _val_samples(runs: list[RunOutcome]) -> int | None:
    firsts = (same[0] for same in _by_seed(runs).values())
    counts = [run.results.val_samples for run in firsts if run.results and run.results.val_samples]
    return (sum(counts) if _folds(runs[0]) else counts[0]) if counts else None


def _over_seeds(runs: list[RunOutcome], read: Callable[[RunOutcome], float | None]) -> Estimate:
    """A tracked run may have logged no such value."""
    seeds = ([value for run in same if (value := read(run)) is not None] for same in _by_seed(runs).values())
    return _estimate([statistics.mean(values) for values in seeds if values])


def _estimate(values: Sequence[float], ci95: tuple[float, float] | None = None) -> Estimate:
    mean = statistics.mean(values) if values else None
    return Estimate(mean=mean, std=statistics.stdev(values) if len(values) > 1 else None, ci95=ci95)


def _baseline(results: list[Results], split: str, metric: Metric) -> float | None:
    baselines = (getattr(each.baseline, split) for each in results)
    values = [each[metric.name] for each in baselines if metric.name in each]
    return statistics.mean(values) if values else None


def _beats_baseline(item: SummaryItem, results: list[Results], metric: Metric) -> bool | None:
    """The validation score chose the checkpoint, so it beats the baseline even on noise."""
    if item.val_score.mean is None or item.val_baseline is None:
        return None
    gains = [metric.gain(item.val_baseline, item.val_score.mean)]
    if item.test_score.mean is not None and item.test_baseline is not None:
        error = statistics.mean(each.test_gain_error or 0 for each in results)
        luck = statistics.NormalDist().inv_cdf(1 - ERROR_RATE) * error
        gains.append(metric.gain(item.test_baseline, item.test_score.mean) - luck)
    return min(gains) > 0
