"""Curves averaged over seeds: a panel for each point of a sweep but for its colour."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.comparison import SummaryItem, ranking_metric
from normlab.service.experiments import data_facts
from normlab.service.store.metrics import POINT, Points
from normlab.service.store.tables import MetricBlock, Run
from normlab.service.tracked.ranking import default_series
from normlab.web.pages.charts import (
    METRIC_TITLES,
    Line,
    LineChart,
    is_fraction,
    is_training,
    metric_of,
    trained_series,
)
from normlab.web.pages.series import logged_series
from normlab.web.pages.styles import Style
from normlab.web.pages.sweep import MOST_LINES, Sweep, best_groups

MOST_PANELS = 8
MOST_POINTS = 5000
TRAINING_WINDOWS = 25
FEWEST_EPOCHS_FOR_A_CURVE = 4


@dataclass(frozen=True)
class MeanCurves:
    metric: str
    panels: list[LineChart]
    points_left_out: int


def telling_metric(session: Session, runs: Sequence[Run]) -> str:
    """Validation follows each epoch, so runs of few epochs have no validation curve to speak of."""
    if runs[0].kind != "trained":
        names = logged_series(runs)
        return (
            (runs[-1].tracking and runs[-1].tracking.rank_by)
            or default_series(names)
            or next(iter(names), "")
        )
    rows = {name: data_facts(session, name).train_rows for name in {run.dataset or "" for run in runs}}
    epochs = min(
        run.total_steps * run.spec["training"]["batch_size"] / rows[run.dataset or ""] for run in runs
    )
    names = series_of(session, runs)
    return names[0] if epochs >= FEWEST_EPOCHS_FOR_A_CURVE else next(filter(is_training, names))


def series_of(session: Session, runs: Sequence[Run]) -> list[str]:
    """Those that an experiment's page offers."""
    if runs[0].kind != "trained" or runs[0].dataset is None:
        return logged_series(runs)
    return trained_series(ranking_metric(runs), data_facts(session, runs[0].dataset).task)


def mean_curves(session: Session, sweep: Sweep, metric: str) -> MeanCurves:
    colours: defaultdict[str, list[SummaryItem]] = defaultdict(list)
    for item in sweep.summary.items:
        colours[sweep.colour_label(item)].append(item)
    shown = [item for items in best_groups(colours, MOST_LINES).values() for item in items]
    groups = best_groups(sweep.grouped_without(sweep.colour_path, shown), MOST_PANELS)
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
            title = ", ".join(filter(None, [METRIC_TITLES.get(metric, metric), name]))
            panels.append(LineChart(title=title, lines=lines, percent=is_fraction(metric, lines)))
    _share_one_scale(panels)
    return MeanCurves(metric, panels, len(sweep.summary.items) - len(drawn))


def mean_line(name: str, style: Style, seeds: Sequence[Points], metric: str) -> Line:
    """The mean of the seeds that have reached each step, in a band of one standard deviation."""
    points = np.concatenate(seeds)
    steps, at, counts = np.unique(points["step"], return_inverse=True, return_counts=True)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.bincount(at, points["value"]) / counts
        std = np.sqrt(np.bincount(at, (points["value"] - mean[at]) ** 2) / np.maximum(counts - 1, 1))
        lowest = -np.inf if (mean < 0).any() else 0
        known = metric_of(metric)
        highest = known.bounds[1] if known and not (mean > known.bounds[1]).any() else np.inf
        low, high = np.clip([mean - std, mean + std], lowest, highest).tolist()
    return Line(name=name, style=style, x=steps.tolist(), y=mean.tolist(), low=low, high=high)


def window_means(points: Points, total_steps: int) -> Points:
    """A point at the end of each window. Single batches are too noisy to compare variants by."""
    width = -(-total_steps // TRAINING_WINDOWS)
    ends = np.minimum(-(-points["step"] // width) * width, total_steps)
    steps, at, counts = np.unique(ends, return_inverse=True, return_counts=True)
    means = np.empty(len(steps), POINT)
    means["step"], means["value"] = steps, np.bincount(at, points["value"]) / counts
    return means


def _read(session: Session, run_ids: Collection[int], metric: str) -> dict[int, Points]:
    """In one query, since a sweep may have a thousand runs. Those that the means leave out stay out."""
    query = (
        select(Run.id, Run.total_steps, MetricBlock.points)
        .join_from(Run, MetricBlock)
        .where(Run.id.in_(run_ids), Run.status.not_in(("failed", "cancelled")), MetricBlock.name == metric)
        .order_by(Run.id)
        .execution_options(yield_per=256)
    )
    curves = {}
    for (run_id, total_steps), blocks in itertools.groupby(session.execute(query), lambda row: row[:2]):
        points = np.frombuffer(b"".join(block.points for block in blocks), POINT)
        last_step = max(total_steps, int(points["step"][-1]), 1)
        curves[run_id] = (
            window_means(points, last_step) if is_training(metric) or len(points) > MOST_POINTS else points
        )
    return curves


def _share_one_scale(panels: Sequence[LineChart]) -> None:
    values = np.array([value for panel in panels for line in panel.lines for value in line.low + line.high])
    finite = values[np.isfinite(values)]
    for panel in panels:
        panel.y_include = [float(finite.min()), float(finite.max())] if len(finite) else None
