"""How a sweep is laid out: which path gives the colours, the ranking's bars, and the score against a path."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from normlab.comparison import Summary, SummaryItem
from normlab.comparison.roles import name_of, norm_type
from normlab.scores.metrics import Metric
from normlab.web.pages.charts import Line, LineChart
from normlab.web.pages.formats import abridged, capitalized
from normlab.web.pages.styles import Style, norm_style, numbered_style, told_apart

MOST_LINES = 12
LONGEST_TICK = 24
# Values that span this ratio, as batch sizes and learning rates do, get a logarithmic axis.
LOG_AXIS_RATIO = 8


@dataclass(frozen=True)
class Standing:
    item: SummaryItem
    style: Style
    interval: list[float]
    """Low end, mean and high end, as fractions of a scale that all share. Empty without a score."""


class Sweep:
    def __init__(self, summary: Summary, only_norm: str, *, varied_only: bool = False) -> None:
        """`varied_only` is for tracked runs, which state many parameters that never change."""
        self.summary = summary
        stated = list(summary.items[0].parameters)
        self.paths = [path for path in stated if not varied_only or len(self._values(path)) > 1]
        self.colour_path = min(self.paths, key=self._claim_to_colour, default="")
        values = self._values(self.colour_path) if self.paths else {"": only_norm}
        styles = told_apart(_style(value, index) for index, value in enumerate(values.values()))
        self.styles = dict(zip(values, styles, strict=True))
        """By the label of each value of `colour_path`."""

    @property
    def axes(self) -> list[str]:
        """The paths that the score can be drawn against."""
        others = [path for path in self.paths if path != self.colour_path]
        return sorted(others, key=self._is_numeric, reverse=True) or list(
            filter(self._is_numeric, self.paths)
        )

    def colour_label(self, item: SummaryItem) -> str:
        return item.labels.get(self.colour_path, "")

    def style(self, item: SummaryItem) -> Style:
        return self.styles[self.colour_label(item)]

    def standings(self) -> list[Standing]:
        """The best first, and the points without a score last."""
        ranked = [self.summary.items[index] for index in self.summary.ranking]
        spans = [_span(item) for item in ranked]
        end = max((high for _, _, high in spans), default=0.0)
        width = end - min((low for low, _, _ in spans), default=0.0) or 1.0
        scored = [
            Standing(item, self.style(item), [1 - (end - value) / width for value in span])
            for item, span in zip(ranked, spans, strict=True)
        ]
        return scored + [
            Standing(item, self.style(item), []) for item in self.summary.items if item.rank is None
        ]

    def score_chart(self, axis: str) -> LineChart:
        """The mean validation score against `axis`, with a line for each combination of the other paths."""
        metric, values = self.summary.metric, self._values(axis)
        numbers = {label: value for label, value in values.items() if isinstance(value, int | float)}
        numeric = self._is_numeric(axis)
        places = numbers if numeric else {label: index for index, label in enumerate(values)}

        groups = self.grouped_without(axis, (item for item in self.summary.items if item.rank is not None))
        groups = best_groups(groups, MOST_LINES)
        styles = told_apart(self.style(items[0]) for items in groups.values())
        lowest, highest = min(places.values()), max(places.values())
        short = abridged(places, LONGEST_TICK)
        field = axis.rpartition(".")[2].replace("_", " ")
        return LineChart(
            title=f"{capitalized(metric.on('validation'))} against {field}",
            lines=[
                _score_line(
                    name or "mean", style, metric, {places[item.labels[axis]]: item for item in items}
                )
                for (name, items), style in zip(groups.items(), styles, strict=True)
            ],
            x_title=axis,
            ticks=[(place, short[label]) for label, place in places.items()],
            log_x=numeric and lowest > 0 and highest >= LOG_AXIS_RATIO * lowest,
            percent=metric.percent,
        )

    def grouped_without(self, path: str, items: Iterable[SummaryItem]) -> dict[str, list[SummaryItem]]:
        """The points that differ only in `path`, under a name for what they share."""
        groups = defaultdict(list)
        for item in items:
            groups[name_of({other: item.parameters[other] for other in self.paths if other != path})].append(
                item
            )
        return groups

    def _values(self, path: str) -> dict[str, JsonValue]:
        return {item.labels[path]: item.parameters[path] for item in self.summary.items}

    def _is_numeric(self, path: str) -> bool:
        return all(type(value) in (int, float) for value in self._values(path).values())

    def _claim_to_colour(self, path: str) -> tuple[bool, bool, int]:
        """Norms first, then other named things, then whatever has the fewest values."""
        values = self._values(path).values()
        return not all(map(norm_type, values)), self._is_numeric(path), len(values)


def best_groups(groups: Mapping[str, list[SummaryItem]], count: int) -> dict[str, list[SummaryItem]]:
    """Those with the best points, in the order that they had."""
    best = sorted(groups, key=lambda name: min(item.rank or math.inf for item in groups[name]))[:count]
    return {name: items for name, items in groups.items() if name in best}


def _style(value: JsonValue, index: int) -> Style:
    name = norm_type(value)
    return norm_style(name) if name else numbered_style(index)


def _span(item: SummaryItem) -> tuple[float, float, float]:
    mean = item.val_score.mean or 0.0
    low, high = item.val_score.ci95 or (mean, mean)
    return low, mean, high


def _score_line(name: str, style: Style, metric: Metric, points: Mapping[float, SummaryItem]) -> Line:
    line = Line(name=name, style=style, x=sorted(points))
    for place in line.x:
        score = points[place].val_score
        mean, std = score.mean or 0.0, score.std or 0.0
        line.y.append(mean)
        line.low.append(metric.clip(mean - std))
        line.high.append(metric.clip(mean + std))
    return line
