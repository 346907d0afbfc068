"""An experiment's page: which variant won, and the evidence."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from normlab.answers import ExperimentOverview
from normlab.service.describe import summary_of
from normlab.service.store.experiments import find_experiment, overview_of
from normlab.service.store.tables import Experiment, Run
from normlab.summary import SummaryItem
from normlab.summary.verdicts import caveats
from normlab.tuning.trials import Trial
from normlab.web.api.runs import Order as RunOrder
from normlab.web.dependencies import Reading, RowId
from normlab.web.pages.charts import LineChart
from normlab.web.pages.comparisons import Panel, panels
from normlab.web.pages.lists import ListPage, RunFilters, run_list
from normlab.web.pages.mean_curves import MeanCurves, mean_curves, series_of, telling_metric
from normlab.web.pages.rendering import render
from normlab.web.pages.sweep import Standing, Sweep

router = APIRouter()

MOST_STANDINGS = 100


class View(RunFilters):
    order_by: RunOrder = "id"
    axis: str = ""
    metric: str | None = None


@dataclass(frozen=True)
class ExperimentPage:
    experiment: Experiment
    overview: ExperimentOverview
    sweep: Sweep
    is_tuned: bool
    panels: list[Panel]
    caveats: list[str]
    standings: list[Standing]
    """Empty where the panels show every point."""
    trials: list[tuple[SummaryItem, Trial]]
    sick_runs: list[Run]
    score_chart: LineChart | None
    curves: MeanCurves
    series: list[str]
    runs: ListPage


@router.get("/experiments/{experiment_id}")
def show_experiment(
    experiment_id: RowId, request: Request, session: Reading, view: Annotated[View, Query()]
) -> Response:
    experiment = find_experiment(session, experiment_id)
    is_tracked = experiment.kind == "tracked"
    norm_type = "" if is_tracked else experiment.spec["network"]["norm"]["type"]
    summary, is_tuned = summary_of(experiment), bool(experiment.spec.get("tune"))
    sweep = Sweep(summary, norm_type, varied_only=is_tracked)
    shown = list(panels(session, sweep))
    shows_every_point = is_tuned and sum(len(panel.entries) for panel in shown) == len(summary.items)
    is_drawn_already = any(panel.chart and [panel.chart.x_title] == sweep.axes for panel in shown)
    axis = view.axis if view.axis in sweep.axes else next(iter(sweep.axes), None)
    page = ExperimentPage(
        experiment=experiment,
        overview=overview_of(experiment),
        sweep=sweep,
        is_tuned=is_tuned,
        panels=shown,
        caveats=caveats(summary.comparisons, summary.items),
        standings=sweep.standings()[:MOST_STANDINGS] if sweep.paths and not shows_every_point else [],
        trials=[(item, trial) for item in summary.items for trial in item.trials],
        sick_runs=[run for run in experiment.runs if run.health in ("warning", "error")],
        score_chart=sweep.score_chart(axis) if axis and summary.ranking and not is_drawn_already else None,
        curves=mean_curves(session, sweep, view.metric or telling_metric(session, experiment.runs)),
        series=series_of(session, experiment.runs),
        runs=run_list(session, view, experiment_id),
    )
    return render(request, "experiment.html", page)
