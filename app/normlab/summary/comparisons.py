"""Which norms are tied for best under each condition, and by how much the others trail."""

from collections.abc import Sequence
from typing import Literal

from pydantic import JsonValue

from normlab.metrics import Metric
from normlab.records import Record
from normlab.spec import label_point
from normlab.summary.intervals import Differences, Variant
from normlab.summary.points import SummaryItem
from normlab.summary.roles import Roles, grouped, key_of, name_of

Standing = Literal["best", "tied", "behind", "unclear", "alone", "unscored"]

# Of the leader's score. An interval wide enough to hide a larger gap shows too few seeds, and no tie.
WIDEST_TIE = 0.1


class Contender(Record):
    item: int
    """An index into `items`: its best point under this condition."""
    label: str
    """Such as "group_norm(groups=4)"."""
    chosen: dict[str, JsonValue]
    """What it is judged at: the tuned values, and the best of a swept learning rate or the like."""
    standing: Standing
    """`best` beats every other beyond chance, and those that are `tied` cannot be told from the leader.
    `unclear` has one seed, or seeds that disagree too much to tell. `alone` is the only one with a score."""
    behind: float | None = None
    """By how much the leader's mean validation score is better. Null for the leader."""
    ci95: tuple[float, float] | None = None
    """For `behind`. All such intervals of a summary hold together, 95 times in 100."""

    def show_behind(self, metric: Metric) -> str | None:
        """Such as "1.20 ± 0.85", in points for a percentage."""
        if self.behind is None:
            return None
        figures = [self.behind, *([self.ci95[1] - self.behind] if self.ci95 else [])]
        return " ± ".join(metric.show_spread(figure) for figure in figures)


class Comparison(Record):
    condition: dict[str, JsonValue]
    """The swept values that its contenders share. Empty where there is only one comparison."""
    label: str
    """Such as "batch_size=2"."""
    contenders: list[Contender]
    """The leader first."""
    recommended: int | None
    """An index into `items`: the leader or, if that had a problem, the best tied with it that had none."""
    covers_samples: bool
    """Whether the intervals cover the luck of the samples. Tracked runs, and those of 0.1.0, kept no record
    of it, so theirs cover only the seeds."""
    verdict: str = ""

    @property
    def choice(self) -> Contender | None:
        """The one that is recommended."""
        return next((each for each in self.contenders if each.item == self.recommended), None)

    @property
    def chosen_paths(self) -> list[str]:
        return list(dict.fromkeys(path for each in self.contenders for path in each.chosen))


def compare(items: Sequence[SummaryItem], variants: Sequence[Variant], metric: Metric) -> list[Comparison]:
    """`items` are ranked already."""
    points = [item.parameters for item in items]
    roles = Roles.of(points)
    fields = [
        grouped(indices, lambda index: key_of(points[index], roles.rivals))
        for indices in grouped(range(len(items)), lambda index: key_of(points[index], roles.conditions))
    ]
    # Choosing each rival's best point is a comparison too, so every pair of points of two rivals counts.
    sizes = [[sum(items[index].rank is not None for index in rival) for rival in field] for field in fields]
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
        _judge(scored, [variants[each.item] for each in scored], metric, pairs)
        condition = {path: points[field[0][0]][path] for path in roles.conditions}
        comparisons.append(
            Comparison(
                condition=condition,
                label=label_point(condition),
                contenders=contenders,
                recommended=_recommend(scored, items),
                covers_samples=bool(scored)
                and all(variants[each.item].left_out is not None for each in scored),
            )
        )
    return comparisons


def has_problem(item: SummaryItem) -> bool:
    return bool(item.failed) or item.health in ("warning", "error")


def _contender(index: int, item: SummaryItem, roles: Roles) -> Contender:
    return Contender(
        item=index,
        label=name_of({path: item.parameters[path] for path in roles.rivals}),
        chosen={path: item.parameters[path] for path in roles.choices} | item.tuned,
        standing="unscored",
    )


def _judge(contenders: list[Contender], variants: list[Variant], metric: Metric, pairs: int) -> None:
    if len(contenders) < 2:
        for only in contenders:
            only.standing = "alone"
        return
    (leader, *others), differences = contenders, Differences(variants, pairs)
    lead = float(variants[0].scores.mean())
    for other, variant in zip(others, variants[1:], strict=True):
        # Rounded as the ranks are, so that a tie is exactly 0.
        other.behind = behind = metric.gain(rounded(float(variant.scores.mean())), rounded(lead))
        if (margin := differences.margin(variant)) is None:
            other.standing = "unclear"
            continue
        other.ci95 = behind - margin, behind + margin
        is_steady = variant not in differences.erratic and len(variant.seeds) >= len(variants[0].seeds)
        is_close = behind <= WIDEST_TIE * abs(lead)
        other.standing = "behind" if behind > margin else "tied" if is_steady and is_close else "unclear"
    standings = {other.standing for other in others}
    leader.standing = "best" if standings == {"behind"} else "tied" if "tied" in standings else "unclear"


def rounded(score: float) -> float:
    """So that equal numbers of right answers tie however they were summed."""
    return float(f"{score:.12g}")


def _recommend(scored: list[Contender], items: Sequence[SummaryItem]) -> int | None:
    if len(scored) < 2:
        return None
    candidates = [scored[0].item, *(each.item for each in scored[1:] if each.standing == "tied")]
    return next((index for index in candidates if not has_problem(items[index])), candidates[0])
