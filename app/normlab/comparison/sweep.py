"""An experiment's summary: its points, their ranking on the validation score, and the verdict."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pydantic import Field, JsonValue

from normlab.comparison.contenders import Comparison, compare, rounded
from normlab.comparison.points import SummaryItem, by_point, item_of, paths_of, variant_of
from normlab.comparison.ranking import Ranking, RunOutcome
from normlab.comparison.roles import Role, RoleRequest, assign_roles
from normlab.comparison.tuning.trials import Trial
from normlab.comparison.verdicts import overall_verdict, put_in_words
from normlab.errors import Fault
from normlab.frames import Row, Tabular, flatten, html_table
from normlab.records import Record
from normlab.scores.metrics import ACCURACY, Metric
from normlab.spec import label_value


class Summary(Record, Tabular):
    metric: Metric
    """What ranks the points."""
    items: list[SummaryItem]
    """One for each sweep point. Numbers are in ascending order, and other values in the sweep's."""
    ranking: list[int]
    """Indices into `items`, the best mean validation score first. The test split never picks."""
    roles: dict[str, Role] = Field(default_factory=dict)
    """Of each parameter that varies: `compare` its values, take the `best`, or keep them `separate`."""
    comparisons: list[Comparison] = Field(default_factory=list)
    """The variants against each other, once for each batch size or other value that is kept separate."""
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
        hidden = ("best_run_id", "cancelled", "unfinished", "failed", "repeats", "lacking_data", "_samples")
        rows = [
            {name: cell for name, cell in row.items() if not name.endswith(hidden)} for row in self.to_rows()
        ]
        return html_table(rows, self.verdict)


def summarize(
    runs: Iterable[RunOutcome],
    trials: Mapping[int | None, Sequence[Trial]] | None = None,
    ranking: Ranking | None = None,
    request: RoleRequest | None = None,
) -> Summary:
    """`trials` are those of each `point` of the runs. By default the runs rank by their own scores."""
    runs, trials = list(runs), trials or {}
    paths, ranking = paths_of(runs), ranking or Ranking.of(runs)
    metric, groups = ranking.metric, by_point(runs, paths)
    variants = [variant_of(group, ranking) for group in groups]
    items = [
        item_of(group, paths, variant, ranking, trials.get(group[0].point, ()))
        for group, variant in zip(groups, variants, strict=True)
    ]
    order = _rank(items, metric)
    roles = assign_roles([item.parameters for item in items], request or RoleRequest()) if items else {}
    comparisons = compare(items, variants, roles)
    for comparison in comparisons:
        put_in_words(comparison, items, metric)
    return Summary(
        metric=metric,
        items=items,
        ranking=order,
        roles=roles,
        comparisons=comparisons,
        verdict=overall_verdict(comparisons, items, metric),
    )


def _rank(items: Sequence[SummaryItem], metric: Metric) -> list[int]:
    """Gives each scored item its rank, and returns their indices, the best first."""
    means = {index: item.val_score.mean for index, item in enumerate(items)}
    scores = {index: rounded(mean) for index, mean in means.items() if mean is not None}
    order = sorted(scores, key=lambda index: metric.sort_key(scores[index]))
    ranks: dict[float, int] = {}
    for position, index in enumerate(order, start=1):
        items[index].rank = ranks.setdefault(scores[index], position)
    return order


def _cells(values: Mapping[str, JsonValue]) -> Row:
    return {
        path: value if isinstance(value, int | float | None) else label_value(value)
        for path, value in values.items()
    }
