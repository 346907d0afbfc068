"""Any runs side by side: their curves overlaid, and the fields in which their specs differ."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from normlab.frames import flatten
from normlab.metrics import Metric
from normlab.service.store import metrics
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.tables import Experiment, Run
from normlab.spec import Spec, label_value
from normlab.summary import best_run, ranking_metric
from normlab.web.dependencies import Reading
from normlab.web.pages.charts import METRIC_TITLES, Line, LineChart, is_fraction, is_training
from normlab.web.pages.differences import differences
from normlab.web.pages.rendering import MOST_COMPARED, render
from normlab.web.pages.series import MOST_CHARTS, logged_series
from normlab.web.pages.styles import Style, run_styles

router = APIRouter()

POINTS_PER_CHART = 10_000
POINTS_PER_LINE = 1000

RunIds = Annotated[list[Annotated[int, Field(ge=0, le=LARGEST_INTEGER)]] | None, Query(alias="run")]


@dataclass(frozen=True)
class ScoreRow:
    title: str
    metric: Metric
    values: list[float | None]
    baselines: list[float | None]
    best: float | None


@dataclass(frozen=True)
class ComparePage:
    runs: list[Run]
    styles: list[Style]
    unknown_ids: list[int]
    left_out: int
    """Of the runs that were asked for, beyond the most that are compared."""
    best: list[Run]
    """Several on a tie, and none where the runs rank by different metrics."""
    scores: list[ScoreRow]
    differences: list[tuple[str, list[str]]]
    charts: list[LineChart]


@router.get("/compare")
def show_comparison(request: Request, session: Reading, run_ids: RunIds = None) -> Response:
    asked = list(dict.fromkeys(run_ids or ()))
    wanted = asked[:MOST_COMPARED]
    query = (
        select(Run).where(Run.id.in_(wanted)).options(joinedload(Run.experiment).load_only(Experiment.name))
    )
    found = {run.id: run for run in session.scalars(query)}
    runs = [found[run_id] for run_id in wanted if run_id in found]
    styles = run_styles([run.id for run in runs])
    page = ComparePage(
        runs=runs,
        styles=styles,
        unknown_ids=[run_id for run_id in wanted if run_id not in found],
        left_out=len(asked) - len(wanted),
        best=_best(runs),
        scores=_scores(runs),
        differences=_differences(runs),
        charts=_overlaid_curves(session, runs, styles),
    )
    return render(request, "compare.html", page)


def _best(runs: list[Run]) -> list[Run]:
    metric = ranking_metric(runs)
    first = best_run(runs, metric) if all(run.metric in (metric, None) for run in runs) else None
    return [run for run in runs if first and run.score == first.score]


def _scores(runs: list[Run]) -> list[ScoreRow]:
    """Each metric that ranks any of the runs, for all runs that have it."""
    rows = []
    for metric in dict.fromkeys(run.metric for run in runs if run.metric):
        for split, title in (("val", "validation"), ("test", "test")):
            pairs = [_score_and_baseline(run, split, metric) for run in runs]
            values = [value for value, _ in pairs]
            best = min(values, key=metric.sort_key) if split == "val" else None
            if split == "val" or any(value is not None for value in values):
                rows.append(ScoreRow(metric.on(title), metric, values, [each for _, each in pairs], best))
    return rows


def _score_and_baseline(run: Run, split: str, metric: Metric) -> tuple[float | None, float | None]:
    if results := run.results:
        return getattr(results.scores, split).get(metric.name), getattr(results.baseline, split).get(
            metric.name
        )
    return (run.score if split == "val" else run.test_score) if run.metric == metric else None, None


def _differences(runs: list[Run]) -> list[tuple[str, list[str]]]:
    """Of their specs or, since a tracked run has none, of their parameters."""
    if runs and all(run.kind == "trained" for run in runs):
        return list(differences([Spec.model_validate(run.spec | {"name": None}) for run in runs]))
    stated = [flatten(run.parameters) | {"seed": run.seed} for run in runs]
    paths = dict.fromkeys(path for each in stated for path in each)
    rows = ((path, [label_value(each.get(path, "–")) for each in stated]) for path in paths)
    return [(path, values) for path, values in rows if len(set(values)) > 1]


def _overlaid_curves(session: Session, runs: list[Run], styles: list[Style]) -> list[LineChart]:
    titles = METRIC_TITLES | {
        name: METRIC_TITLES.get(name, name) for name in logged_series(runs)[:MOST_CHARTS]
    }
    charts = {metric: LineChart(title=title, lines=[]) for metric, title in titles.items()}
    for run, style in zip(runs, styles, strict=True):
        points = min(POINTS_PER_CHART // len(runs), POINTS_PER_LINE)
        for metric, series in metrics.read(session, run.id, max_points=points, names=charts.keys()).items():
            line = Line(
                name=f"Run {run.id}",
                style=style,
                x=[*series.steps],
                y=series.values,
                faint=is_training(metric),
            )
            charts[metric].lines.append(line)
    for metric, chart in charts.items():
        chart.percent = is_fraction(metric, chart.lines)
    return [chart for chart in charts.values() if chart.lines]
