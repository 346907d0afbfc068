"""Validation curves averaged over seeds: a panel for each point of a sweep but for its colour."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.pages.charts import METRIC_TITLES, Line, LineChart
from normlab.pages.styles import Style
from normlab.pages.sweep import MOST_LINES, Sweep, best_groups, grouped_without
from normlab.store.metrics import POINT, Points
from normlab.store.tables import MetricBlock, Run
from normlab.summary import SummaryItem

Metric = Literal["val/accuracy", "val/loss"]

MOST_PANELS = 8


@dataclass(frozen=True)
class MeanCurves:
    panels: list[LineChart]
    points_left_out: int


def mean_curves(session: Session, sweep: Sweep, metric: Metric) -> MeanCurves:
    colours: defaultdict[str, list[SummaryItem]] = defaultdict(list)
    for item in sweep.summary.items:
        colours[sweep.colour_label(item)].append(item)
    shown = [item for items in best_groups(colours, MOST_LINES).values() for item in items]
    groups = best_groups(grouped_without(sweep.colour_path, shown), MOST_PANELS)
    drawn = [item for items in groups.values() for item in items]
    curves = _read(session, [run_id for item in drawn for run_id in item.run_ids], metric)

    panels = []
    for name, items in groups.items():
        lines = [
            mean_line(sweep.colour_label(item) or "mean", sweep.style(item), seeds, metric)
            for item in items
            if (seeds := [curves[run_id] for run_id in item.run_ids if run_id in curves])
        ]
        if lines:
            title = f"{METRIC_TITLES[metric]}, {name}" if name else METRIC_TITLES[metric]
            panels.append(LineChart(title=title, lines=lines, percent=metric == "val/accuracy"))
    _share_one_scale(panels)
    return MeanCurves(panels, len(sweep.summary.items) - len(drawn))


def mean_line(name: str, style: Style, seeds: Sequence[Points], metric: Metric) -> Line:
    """The mean of the seeds that have reached each step, in a band of one standard deviation."""
    points = np.concatenate(seeds)
    steps, at, counts = np.unique(points["step"], return_inverse=True, return_counts=True)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.bincount(at, points["value"]) / counts
        std = np.sqrt(np.bincount(at, (points["value"] - mean[at]) ** 2) / np.maximum(counts - 1, 1))
        low, high = np.clip([mean - std, mean + std], 0, 1 if metric == "val/accuracy" else None).tolist()
    return Line(name=name, style=style, x=steps.tolist(), y=mean.tolist(), low=low, high=high)


def _read(session: Session, run_ids: Collection[int], metric: Metric) -> dict[int, Points]:
    """In one query, since a sweep may have a thousand runs. Those that the means leave out stay out."""
    blocks = (
        select(MetricBlock.run_id, MetricBlock.points)
        .join(Run)
        .where(Run.id.in_(run_ids), Run.status.not_in(("failed", "cancelled")), MetricBlock.name == metric)
    )
    packed: defaultdict[int, bytes] = defaultdict(bytes)
    for run_id, points in session.execute(blocks):
        packed[run_id] += points
    return {run_id: np.frombuffer(points, POINT) for run_id, points in packed.items()}


def _share_one_scale(panels: Sequence[LineChart]) -> None:
    values = np.array([value for panel in panels for line in panel.lines for value in line.low + line.high])
    finite = values[np.isfinite(values)]
    for panel in panels:
        panel.y_include = [float(finite.min()), float(finite.max())] if len(finite) else None
