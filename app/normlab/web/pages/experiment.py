"""An experiment's page: which variant won, and the evidence."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from normlab.answers import ExperimentOverview
from normlab.service.store.experiments import find_experiment, overview_of
from normlab.service.store.tables import Experiment, Run
from normlab.summary import summarize
from normlab.web.api.runs import Order as RunOrder
from normlab.web.dependencies import Reading, RowId
from normlab.web.pages.charts import METRIC_TITLES, LineChart
from normlab.web.pages.lists import ListPage, RunFilters, run_list
from normlab.web.pages.mean_curves import MeanCurves, mean_curves, telling_metric
from normlab.web.pages.rendering import render
from normlab.web.pages.series import logged_series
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
    standings: list[Standing]
    best_run: Run | None
    """The best seed of the leading point."""
    sick_runs: list[Run]
    accuracy_chart: LineChart | None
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
    sweep = Sweep(summarize(experiment.runs), norm_type, varied_only=is_tracked)
    standings = sweep.standings()[:MOST_STANDINGS]
    leading_ids = set(standings[0].item.run_ids)
    leading = [run for run in experiment.runs if run.id in leading_ids and run.status == "succeeded"]
    axis = view.axis if view.axis in sweep.axes else next(iter(sweep.axes), None)
    page = ExperimentPage(
        experiment=experiment,
        overview=overview_of(experiment),
        sweep=sweep,
        standings=standings,
        best_run=max(leading, key=lambda run: run.val_accuracy or 0.0, default=None),
        sick_runs=[run for run in experiment.runs if run.health in ("warning", "error")],
        accuracy_chart=sweep.accuracy_chart(axis) if axis and sweep.summary.ranking else None,
        curves=mean_curves(session, sweep, view.metric or telling_metric(session, experiment.runs)),
        series=logged_series(experiment.runs) if is_tracked else list(METRIC_TITLES),
        runs=run_list(session, view, experiment_id),
    )
    return render(request, "experiment.html", page)
