"""Any runs side by side: their curves overlaid, and the fields in which their specs differ."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from normlab.comparison import best_run, ranking_metric
from normlab.scores.metrics import ACCURACY, Metric
from normlab.service.store import metrics
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.tables import Experiment, Run
from normlab.spec import Spec
from normlab.web.dependencies import Reading
from normlab.web.pages.charts import METRIC_TITLES, Line, LineChart, is_fraction, is_training
from normlab.web.pages.differences import Row, differences, parameter_differences
from normlab.web.pages.rendering import MOST_COMPARED, render
from normlab.web.pages.series import MOST_CHARTS, logged_series, measure_of
from normlab.web.pages.styles import Style, run_styles

router = APIRouter()

POINTS_PER_CHART = 10_000
POINTS_PER_LINE = 1000
TEST_SERIES = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)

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
    differences: dict[str, list[Row]]
    """Of the "specs" and of the "parameters", where several of the runs have those."""
    charts: list[LineChart]
    charts_left_out: int


@router.get("/compare")
def show_comparison(request: Request, session: Reading, run_ids: RunIds = None, series: str = "") -> Response:
    asked = list(dict.fromkeys(run_ids or ()))
    wanted = asked[:MOST_COMPARED]
    query = (
        select(Run).where(Run.id.in_(wanted)).options(joinedload(Run.experiment).load_only(Experiment.name))
    )
    found = {run.id: run for run in session.scalars(query)}
    runs = [found[run_id] for run_id in wanted if run_id in found]
    styles = run_styles([run.id for run in runs])
    scores, logged = _scores(runs), _matching_series(runs, series)
    page = ComparePage(
        runs=runs,
        styles=styles,
        unknown_ids=[run_id for run_id in wanted if run_id not in found],
        left_out=len(asked) - len(wanted),
        best=_best(runs),
        scores=scores + _logged_test_scores(session, runs, scores),
        differences=_differences(runs),
        charts=_overlaid_curves(session, runs, styles, logged[:MOST_CHARTS], series),
        charts_left_out=len(logged[MOST_CHARTS:]),
    )
    return render(request, "compare.html", page)


@router.get("/compare/deleted")
def find_deleted(session: Reading, run_ids: RunIds = None) -> list[int]:
    """Of the runs that a tab has ticked."""
    asked = (run_ids or [])[:MOST_COMPARED]
    return sorted(set(asked) - set(session.scalars(select(Run.id).where(Run.id.in_(asked)))))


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
    if metric == ACCURACY and run.metric != metric:
        return run.val_accuracy if split == "val" else run.test_accuracy, None
    return (run.score if split == "val" else run.test_score) if run.metric == metric else None, None


def _logged_test_scores(session: Session, runs: list[Run], shown: list[ScoreRow]) -> list[ScoreRow]:
    """The last value of each series that tracked runs have logged for the test split, unless a row has it."""
    names = [name for name in logged_series(runs) if TEST_SERIES.search(name)][:MOST_CHARTS]
    rows = []
    for name in names:
        logged = [metrics.read_values(session, run.id, name) for run in runs]
        values = [float(each[-1]) if len(each) else None for each in logged]
        if not any(
            all(value in (None, other) for value, other in zip(values, row.values, strict=True))
            for row in shown
        ):
            metric = Metric(name=name, label=name, higher_is_better=True)
            rows.append(ScoreRow(f"Last {name}", metric, values, [None] * len(runs), best=None))
    return rows


def _differences(runs: list[Run]) -> dict[str, list[Row]]:
    """A tracked run has parameters in place of a spec, so each kind is compared with its own."""
    trained, tracked = [run for run in runs if run.kind == "trained"], [run for run in runs if run.tracking]
    groups = {
        "specs": (trained, differences([Spec.model_validate(run.spec | {"name": None}) for run in trained])),
        "parameters": (
            tracked,
            parameter_differences([_parameters(run) | {"seed": run.seed} for run in tracked]),
        ),
    }
    return {
        what: [(path, _spread(values, members, runs)) for path, values in rows]
        for what, (members, rows) in groups.items()
        if len(members) > 1
    }


def _spread(values: list[str], members: list[Run], runs: list[Run]) -> list[str]:
    by_id = {run.id: value for run, value in zip(members, values, strict=True)}
    return [by_id.get(run.id, "") for run in runs]


def _matching_series(runs: list[Run], search: str) -> list[str]:
    """Those that tracked runs have logged, with the loss first, so that it is never left out."""
    names = [name for name in logged_series(runs) if search.casefold() in name.casefold()]
    return sorted(names, key=lambda name: measure_of(name).lower() != "loss")


def _overlaid_curves(
    session: Session, runs: list[Run], styles: list[Style], logged: list[str], search: str
) -> list[LineChart]:
    titles = {name: title for name, title in METRIC_TITLES.items() if search.casefold() in name}
    titles |= {name: METRIC_TITLES.get(name, name) for name in logged}
    if not titles:
        return []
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


def _parameters(run: Run) -> dict[str, Any]:
    if run.kind == "tracked":
        return run.parameters
    script = run.spec["script"]
    return {**script["parameters"], "command": " ".join(script["command"]), "code": script["code"][:12]}
