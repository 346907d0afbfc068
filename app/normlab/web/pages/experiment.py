"""An experiment's page: which variant won, and the evidence."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from normlab.answers import ExperimentOverview
from normlab.service.scores import recommended_first
from normlab.service.store.checkpoints import list_checkpoints
from normlab.service.store.experiments import find_experiment, overview_of
from normlab.service.store.tables import Checkpoint, Experiment, Run
from normlab.summary import best_run, summarize
from normlab.web.api.runs import Order as RunOrder
from normlab.web.dependencies import Reading, RowId
from normlab.web.pages.charts import LineChart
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
    standings: list[Standing]
    best_run: Run | None
    """The best seed of the leading point."""
    checkpoints: list[Checkpoint]
    """Those of the best run, the recommended one first."""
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
    sweep = Sweep(summarize(experiment.runs), norm_type, varied_only=is_tracked)
    standings = sweep.standings()[:MOST_STANDINGS]
    leading_ids = set(standings[0].item.run_ids)
    leading = [run for run in experiment.runs if run.id in leading_ids and run.status == "succeeded"]
    axis = view.axis if view.axis in sweep.axes else next(iter(sweep.axes), None)
    best = best_run(leading, sweep.summary.metric) or next(iter(leading), None)
    page = ExperimentPage(
        experiment=experiment,
        overview=overview_of(experiment),
        sweep=sweep,
        standings=standings,
        best_run=best,
        checkpoints=recommended_first(best, list_checkpoints(session, best.id)) if best else [],
        sick_runs=[run for run in experiment.runs if run.health in ("warning", "error")],
        score_chart=sweep.score_chart(axis) if axis and sweep.summary.ranking else None,
        curves=mean_curves(session, sweep, view.metric or telling_metric(session, experiment.runs)),
        series=series_of(session, experiment.runs),
        runs=run_list(session, view, experiment_id),
    )
    return render(request, "experiment.html", page)
