"""An experiment's summary: its points, their ranking on the validation score, and the verdict."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from pydantic import Field, JsonValue

from normlab.errors import Fault
from normlab.frames import Row, Tabular, flatten, html_table
from normlab.metrics import ACCURACY, Metric
from normlab.records import Record
from normlab.spec import label_value
from normlab.summary.comparisons import Comparison, compare, rounded
from normlab.summary.estimates import difference_interval
from normlab.summary.intervals import Variant
from normlab.summary.points import RunOutcome, SummaryItem, by_point, item_of, paths_of, variant_of
from normlab.summary.verdicts import overall_verdict, verdict_on
from normlab.tuning.trials import Trial

Outcome = TypeVar("Outcome", bound=RunOutcome)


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
    """The first two of `ranking`, whatever they differ in. Null until two points have a score."""
    comparisons: list[Comparison] = Field(default_factory=list)
    """The norms against each other, once for each batch size or other condition."""
    verdict: str
    """The comparisons in words."""
    warnings: list[Fault] = Field(default_factory=list)
    """What tuning found, such as a best value at the edge of its range."""

    def to_rows(self) -> list[Row]:
        """One for each point, the best first."""
        twice = {"val_score", "test_score"} if self.metric == ACCURACY else {"val_accuracy", "test_accuracy"}
        not_figures = {"parameters", "labels", "label", "tuned", "trials", "run_ids", "rank", *twice}
        return [
            {"rank": item.rank}
            | _cells(item.parameters | item.tuned)
            | flatten(item.model_dump(exclude=not_figures))
            for item in sorted(self.items, key=lambda item: item.rank or len(self.items) + 1)
        ]

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        return iter({"points": len(self.items), "verdict": self.verdict}.items())

    def _repr_html_(self) -> str:
        hidden = ("ci95", "best_run_id", "cancelled", "unfinished", "failed")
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


def summarize(
    runs: Iterable[RunOutcome], trials: Mapping[int | None, Sequence[Trial]] | None = None
) -> Summary:
    """`trials` are those of each `point` of the runs."""
    runs, trials = list(runs), trials or {}
    paths, metric = paths_of(runs), ranking_metric(runs)
    groups = by_point(runs, paths)
    variants = [variant_of(group, metric) for group in groups]
    items = [
        item_of(group, paths, variant, trials.get(group[0].point, ()))
        for group, variant in zip(groups, variants, strict=True)
    ]
    means = {index: item.val_score.mean for index, item in enumerate(items)}
    scores = {index: rounded(mean) for index, mean in means.items() if mean is not None}
    ranking = sorted(scores, key=lambda index: metric.sort_key(scores[index]))
    ranks: dict[float, int] = {}
    for position, index in enumerate(ranking, start=1):
        items[index].rank = ranks.setdefault(scores[index], position)
    comparisons = compare(items, variants, metric) if items else []
    for comparison in comparisons:
        comparison.verdict = verdict_on(comparison, items, metric)
    return Summary(
        metric=metric,
        items=items,
        ranking=ranking,
        lead=_lead(variants, scores, metric, *ranking[:2]) if len(ranking) > 1 else None,
        comparisons=comparisons,
        verdict=overall_verdict(comparisons, items),
    )


def _lead(
    variants: list[Variant], scores: dict[int, float], metric: Metric, leader: int, runner_up: int
) -> Lead:
    higher_first = (leader, runner_up) if metric.higher_is_better else (runner_up, leader)
    interval = difference_interval(*(variants[each].scores.tolist() for each in higher_first))
    difference = metric.gain(scores[runner_up], scores[leader])
    within_noise = None if interval is None else interval[0] <= 0 or difference == 0
    return Lead(
        leader=leader, runner_up=runner_up, difference=difference, ci95=interval, within_noise=within_noise
    )


def _cells(values: Mapping[str, JsonValue]) -> Row:
    return {
        path: value if isinstance(value, int | float | None) else label_value(value)
        for path, value in values.items()
    }
