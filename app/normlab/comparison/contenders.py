"""Which variants are tied for best under each condition, by how much the others trail, and which to use."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field, JsonValue

from normlab.comparison.intervals import ERROR_RATE, ONE_SIGMA, Differences, Variant
from normlab.comparison.learning_rates import RateRange, rate_points, rate_range
from normlab.comparison.points import SummaryItem
from normlab.comparison.roles import Role, grouped, key_of, name_of, paths_with, spoken
from normlab.comparison.ties import Reason, break_tie
from normlab.records import Record
from normlab.scores.metrics import Metric
from normlab.spec import label_point

Standing = Literal["best", "leading", "tied", "behind", "unclear", "alone", "unscored"]

# Of the leader's score. An interval wide enough to hide a larger gap shows too few seeds, and no tie.
WIDEST_TIE = 0.1
# Of the leader's score. A simpler variant is worth so small a gap, even if the gap is real.
SLIGHT_GAP = 0.01


class Contender(Record):
    item: int
    """An index into `items`: its best point under this condition."""
    label: str
    """Such as "group_norm(groups=4)"."""
    chosen: dict[str, JsonValue]
    """What it is judged at: the tuned values, and the best of a swept learning rate or the like."""
    standing: Standing
    """`best` beats every other beyond chance, and `leading` does so in a comparison that is not complete.
    Those that are `tied` cannot be told from the leader. `unclear` may be behind, but the seeds do not prove
    it. `alone` is the only one with a score."""
    behind: float | None = None
    """By how much the leader's mean validation score is better. Null for the leader."""
    ci95: tuple[float, float] | None = None
    """For `behind`. All such intervals of a summary hold together, 95 times in 100."""
    trails: bool = False
    """Whether `behind` is over both its 68% margin and 1% of the leader's score. A tied one may trail."""
    trains_at: RateRange | None = None
    """The learning rates at which it trains. It takes three or more rates, with no trial pruned."""

    @property
    def name(self) -> str:
        return spoken(self.label)

    def show_behind(self, metric: Metric) -> str | None:
        """Such as "1.20 ± 0.85", in `unit_of(metric)`."""
        if self.behind is None:
            return None
        figures = [self.behind, *([self.ci95[1] - self.behind] if self.ci95 else [])]
        return " ± ".join(metric.show_spread(figure) for figure in figures)


class Comparison(Record):
    condition: dict[str, JsonValue]
    """The values that its contenders share, of the parameters that are kept separate."""
    label: str
    """Such as "batch_size=2"."""
    contenders: list[Contender]
    """The leader first."""
    complete: bool
    """False while any of its points has no score, unless all runs of that point failed."""
    recommended: int | None = None
    """An index into `items`. It takes a complete comparison, whose leader beats the baseline."""
    reasons: list[Reason] = Field(default_factory=list)
    """What chose it among those that are tied, in order."""
    covers_samples: bool
    """Whether the intervals cover the luck of the samples. Tracked runs keep no record of it, so theirs
    cover only the seeds."""
    headline: str = ""
    """The answer in a few words, such as "Use layer_norm"."""
    explanation: str = ""
    verdict: str = ""
    """The headline and the explanation together."""

    @property
    def choice(self) -> Contender | None:
        """The one that is recommended."""
        return next((each for each in self.contenders if each.item == self.recommended), None)

    @property
    def scored(self) -> list[Contender]:
        return [each for each in self.contenders if each.standing != "unscored"]

    @property
    def chosen_paths(self) -> list[str]:
        return list(dict.fromkeys(path for each in self.contenders for path in each.chosen))


def unit_of(metric: Metric) -> str:
    """Of a difference between two scores."""
    return "points" if metric.percent else metric.label


def compare(
    items: Sequence[SummaryItem], variants: Sequence[Variant], roles: Mapping[str, Role]
) -> list[Comparison]:
    """`items` are ranked already."""
    points = [item.parameters for item in items]
    compared, separate = paths_with(roles, "compare"), paths_with(roles, "separate")
    fields = [
        grouped(indices, lambda index: key_of(points[index], compared))
        for indices in grouped(range(len(items)), lambda index: key_of(points[index], separate))
    ]
    # Choosing each variant's best point is a comparison too, so every pair of points of two variants counts.
    sizes = [[sum(items[index].rank is not None for index in each) for each in field] for field in fields]
    pairs = sum(sum(field) ** 2 - sum(size**2 for size in field) for field in sizes) // 2

    def position(index: int) -> tuple[bool, int]:
        return (rank := items[index].rank) is None, rank or 0

    def choose(indices: list[int]) -> int:
        """A value at which some seeds fail is ranked on its survivors, and so is the last resort."""
        return min(
            indices, key=lambda index: (items[index].rank is None, items[index].failed, position(index))
        )

    comparisons = []
    for field in fields:
        contenders = [
            _contender(index, items[index], roles) for index in sorted(map(choose, field), key=position)
        ]
        scored = [each for each in contenders if items[each.item].rank is not None]
        condition = {path: points[field[0][0]][path] for path in separate}
        comparison = Comparison(
            condition=condition,
            label=label_point(condition),
            contenders=contenders,
            complete=all(is_settled(items[index]) for indices in field for index in indices),
            covers_samples=bool(scored) and all(variants[each.item].covers_samples for each in scored),
        )
        _judge(scored, [variants[each.item] for each in scored], pairs, is_complete=comparison.complete)
        for each in contenders if scored and comparison.complete else ():
            rates = rate_points(items, items[each.item], each.chosen, metric := variants[each.item].metric)
            each.trains_at = rate_range(rates, items[scored[0].item], metric)
        _recommend(comparison, items)
        comparisons.append(comparison)
    return comparisons


def is_settled(item: SummaryItem) -> bool:
    return item.rank is not None or item.failed == item.runs


def rounded(score: float) -> float:
    """So that equal numbers of right answers tie however they were summed."""
    return float(f"{score:.12g}")


def _contender(index: int, item: SummaryItem, roles: Mapping[str, Role]) -> Contender:
    return Contender(
        item=index,
        label=name_of({path: item.parameters[path] for path in paths_with(roles, "compare")}),
        chosen={path: item.parameters[path] for path in paths_with(roles, "best")} | item.tuned,
        standing="unscored",
    )


def _judge(contenders: list[Contender], variants: list[Variant], pairs: int, *, is_complete: bool) -> None:
    """The error rate is shared out among `pairs` comparisons, since any variant might have come first."""
    if len(contenders) < 2:
        for only in contenders:
            only.standing = "alone"
        return
    (leader, *others), first, differences = contenders, variants[0], Differences(variants)
    top = rounded(float(first.scores.mean()))
    for other, variant in zip(others, variants[1:], strict=True):
        other.behind = behind = first.metric.gain(rounded(float(variant.scores.mean())), top)
        if (margin := differences.margin(variant, ERROR_RATE / pairs)) is None:
            other.standing = "unclear"
            continue
        other.ci95 = behind - margin, behind + margin
        is_steady = variant not in differences.erratic and len(variant.seeds) >= len(first.seeds)
        # A tied variant may be recommended, so it gets no benefit of the doubt from the number of pairs.
        may_be_luck = behind <= min(WIDEST_TIE * abs(top), differences.margin(variant, ERROR_RATE) or 0)
        other.standing = "behind" if behind > margin else "tied" if is_steady and may_be_luck else "unclear"
        other.trails = behind > max(SLIGHT_GAP * abs(top), differences.margin(variant, ONE_SIGMA) or 0)
    standings = {other.standing for other in others}
    if standings == {"behind"}:
        leader.standing = "best" if is_complete else "leading"
    else:
        leader.standing = "tied" if "tied" in standings else "unclear"


def _recommend(comparison: Comparison, items: Sequence[SummaryItem]) -> None:
    if len(comparison.scored) < 2 or not comparison.complete:
        return
    leader, *others = comparison.scored
    if items[leader.item].beats_baseline is False:
        return
    tied = {each.item: items[each.item] for each in others if each.standing == "tied"}
    useful = {index: item for index, item in tied.items() if item.beats_baseline is not False}
    ranges = {each.item: each.trains_at for each in comparison.scored}
    trailing = {each.item for each in others if each.trails}
    comparison.recommended, comparison.reasons = break_tie(
        {leader.item: items[leader.item]} | useful, ranges, trailing
    )
