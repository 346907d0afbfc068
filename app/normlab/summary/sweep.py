"""Groups an experiment's runs by sweep point, and ranks the points on their validation score."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from pydantic import JsonValue

from normlab.frames import Row, Tabular, flatten, html_table
from normlab.metrics import ACCURACY, Metric
from normlab.records import FINISHED, Record, Results
from normlab.spec import label_point, label_value
from normlab.summary.estimates import Estimate, difference_interval, estimate


class RunOutcome(Protocol):
    """What a summary reads of a run. The store's rows have it."""

    @property
    def id(self) -> int: ...
    @property
    def status(self) -> str: ...
    @property
    def parameters(self) -> Mapping[str, JsonValue]: ...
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


Outcome = TypeVar("Outcome", bound=RunOutcome)


class SummaryItem(Record):
    parameters: dict[str, JsonValue]
    """This point's value of each swept path."""
    labels: dict[str, str]
    """The same values as short text, such as "group_norm(groups=4)"."""
    label: str
    """The whole point as short text, such as "norm=group_norm(groups=4), batch_size=8"."""
    run_ids: list[int]
    runs: int
    """How many there are, whatever their status. The scores are over those that succeeded."""
    succeeded: int
    failed: int
    cancelled: int
    unfinished: int
    val_score: Estimate
    """Of the summary's `metric`."""
    test_score: Estimate
    val_baseline: float | None
    """What always predicting the commonest class, or the mean, scores."""
    test_baseline: float | None
    val_accuracy: Estimate
    """Whichever metric ranks. Its figures are null for regression."""
    test_accuracy: Estimate
    rank: int | None = None
    """By mean validation score: 1 is the best, and ties share a rank. Null until a run has succeeded."""


class Lead(Record):
    leader: int
    """An index into `items`."""
    runner_up: int
    difference: float
    """By how much the leader's mean validation score is better. Never negative."""
    ci95: tuple[float, float] | None
    """Welch's 95% interval for the difference. Null unless both have two runs that succeeded."""
    within_noise: bool | None
    """Whether that interval includes zero."""


class Summary(Record, Tabular):
    metric: Metric
    """What ranks the points."""
    items: list[SummaryItem]
    """One for each sweep point. Numbers are in ascending order, and other values in the sweep's."""
    ranking: list[int]
    """Indices into `items`, the best mean validation score first. The test split never picks."""
    lead: Lead | None
    """Null until two points have a score."""
    verdict: str
    """All of that in a sentence or two."""

    def to_rows(self) -> list[Row]:
        """One for each point, the best first."""
        twice = {"val_score", "test_score"} if self.metric == ACCURACY else {"val_accuracy", "test_accuracy"}
        not_figures = {"parameters", "labels", "label", "run_ids", "rank", *twice}
        return [
            {"rank": item.rank}
            | {
                path: value if isinstance(value, int | float | None) else item.labels[path]
                for path, value in item.parameters.items()
            }
            | flatten(item.model_dump(exclude=not_figures))
            for item in sorted(self.items, key=lambda item: item.rank or len(self.items) + 1)
        ]

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        return iter({"points": len(self.items), "verdict": self.verdict}.items())

    def _repr_html_(self) -> str:
        hidden = ("ci95", "cancelled", "unfinished", "failed")
        rows = [
            {name: cell for name, cell in row.items() if not name.endswith(hidden)} for row in self.to_rows()
        ]
        return html_table(rows, self.verdict)


def ranking_metric(runs: Iterable[RunOutcome]) -> Metric:
    """A sweep's runs share one. Of other runs, the commonest ranks, and those with another have no score."""
    counts = Counter(run.metric for run in runs if run.metric)
    return max(counts, key=counts.__getitem__, default=ACCURACY)


def best_run(runs: Sequence[Outcome], metric: Metric) -> Outcome | None:
    scored = (run for run in runs if run.score is not None and run.metric == metric)
    return min(scored, key=lambda run: metric.sort_key(run.score), default=None)


def summarize(runs: Iterable[RunOutcome]) -> Summary:
    runs = list(runs)
    paths, metric = _paths(runs), ranking_metric(runs)
    groups = _by_point(runs, paths)
    items = [_item(group, paths, metric) for group in groups]
    means = {index: mean for index, item in enumerate(items) if (mean := item.val_score.mean) is not None}
    # Rounded, so that equal numbers of right answers tie however they were summed.
    scores = {index: float(f"{mean:.12g}") for index, mean in means.items()}
    ranking = sorted(scores, key=lambda index: metric.sort_key(scores[index]))
    ranks: dict[float, int] = {}
    for position, index in enumerate(ranking, start=1):
        items[index].rank = ranks.setdefault(scores[index], position)
    lead = _lead(groups, scores, metric, *ranking[:2]) if len(ranking) > 1 else None
    verdict = " ".join(filter(None, [_outcome(items, ranking, lead, metric), _caveat(items)]))
    return Summary(metric=metric, items=items, ranking=ranking, lead=lead, verdict=verdict)


def _paths(runs: Iterable[RunOutcome]) -> list[str]:
    """Tracked runs need not all state the same parameters. One that a run leaves out counts as null."""
    return list(dict.fromkeys(path for run in runs for path in run.parameters))


def _by_point(runs: Iterable[RunOutcome], paths: list[str]) -> list[list[RunOutcome]]:
    first_seen: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def position(path: str, value: JsonValue) -> tuple[int, float]:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return 0, value
        return 1, first_seen[path].setdefault(json.dumps(value, sort_keys=True), len(first_seen[path]))

    groups = defaultdict(list)
    for run in runs:
        groups[tuple(position(path, run.parameters.get(path)) for path in paths)].append(run)
    return [groups[point] for point in sorted(groups)]


def _values(runs: list[RunOutcome], name: str, metric: Metric | None = None) -> list[float]:
    """Of the runs that succeeded, and that rank by `metric` if it is given."""
    values = (
        getattr(run, name) for run in runs if run.status == "succeeded" and metric in (None, run.metric)
    )
    return [value for value in values if value is not None]  # A tracked run may have logged none.


def _baseline(runs: list[RunOutcome], split: str, metric: Metric) -> float | None:
    baselines = (getattr(run.results.baseline, split) for run in runs if run.results)
    values = [each[metric.name] for each in baselines if metric.name in each]
    return statistics.mean(values) if values else None


def _item(runs: list[RunOutcome], paths: list[str], metric: Metric) -> SummaryItem:
    parameters = {path: runs[0].parameters.get(path) for path in paths}
    ended = Counter(run.status for run in runs if run.status in FINISHED)
    return SummaryItem(
        parameters=parameters,
        labels={path: label_value(value) for path, value in parameters.items()},
        label=label_point(parameters),
        run_ids=[run.id for run in runs],
        runs=len(runs),
        succeeded=ended["succeeded"],
        failed=ended["failed"],
        cancelled=ended["cancelled"],
        unfinished=len(runs) - ended.total(),
        val_score=estimate(_values(runs, "score", metric)),
        test_score=estimate(_values(runs, "test_score", metric)),
        val_baseline=_baseline(runs, "val", metric),
        test_baseline=_baseline(runs, "test", metric),
        val_accuracy=estimate(_values(runs, "val_accuracy")),
        test_accuracy=estimate(_values(runs, "test_accuracy")),
    )


def _lead(
    groups: list[list[RunOutcome]], scores: dict[int, float], metric: Metric, leader: int, runner_up: int
) -> Lead:
    higher_first = (leader, runner_up) if metric.higher_is_better else (runner_up, leader)
    interval = difference_interval(*(_values(groups[each], "score", metric) for each in higher_first))
    difference = metric.gain(scores[runner_up], scores[leader])
    within_noise = None if interval is None else interval[0] <= 0 or difference == 0
    return Lead(
        leader=leader, runner_up=runner_up, difference=difference, ci95=interval, within_noise=within_noise
    )


def _outcome(items: list[SummaryItem], ranking: list[int], lead: Lead | None, metric: Metric) -> str:
    if not ranking:
        return "No run has a score." if any(item.succeeded for item in items) else "No run has succeeded."
    best = items[ranking[0]]
    score = f"{metric.show(best.val_score.mean)} {metric.on('validation')}"
    if lead is None:
        return f"Only {best.label} has a score: {score}." if len(items) > 1 else f"The mean is {score}."
    rival = items[lead.runner_up].label
    if lead.difference == 0:
        return f"{best.label} ties with {rival} at {score}."
    noise = {
        None: "it takes two seeds of each to tell that from noise",
        True: "that is within the noise between seeds",
        False: "that is more than the noise between seeds",
    }[lead.within_noise]
    margin = f"{metric.show_difference(lead.difference)} {'above' if metric.higher_is_better else 'below'}"
    return f"{best.label} leads with {score}, {margin} {rival}; {noise}."


def _caveat(items: list[SummaryItem]) -> str:
    counts = {
        name: sum(getattr(item, name) for item in items) for name in ("failed", "cancelled", "unfinished")
    }
    missing = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"Runs left out of the means: {missing}." if missing else ""
