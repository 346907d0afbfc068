"""An experiment's page: which variant won, and the evidence."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response

from normlab.comparison import RoleRequest, Summary, SummaryItem
from normlab.comparison.contenders import unit_of
from normlab.comparison.roles import ALWAYS_SEPARATE, ROLES, Role, paths_with
from normlab.comparison.tuning.trials import Trial
from normlab.comparison.verdicts import caveats, why_no_score
from normlab.schema.answers import ExperimentOverview
from normlab.service.store.experiments import find_experiment, overview_of
from normlab.service.store.tables import Experiment, Run
from normlab.service.summaries import summary_of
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


class View(RunFilters, RoleRequest):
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
    tables: list[Panel]
    """The panels that have something to compare, or a search to show."""
    unit: str
    """Of a difference between scores."""
    caveats: list[str]
    why_no_score: str
    role_choices: dict[str, dict[Role, dict[Role, list[str]]]]
    """For each parameter and each role that it could take, the query that gives it that role."""
    csv_query: str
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
    is_tracked = experiment.kind != "trained"
    norm_type = "" if is_tracked else experiment.spec["network"]["norm"]["type"]
    summary, is_tuned = summary_of(session, experiment, view), bool(experiment.spec.get("tune"))
    sweep = Sweep(summary, norm_type, varied_only=is_tracked)
    shown = list(panels(session, sweep))
    tables = [panel for panel in shown if is_tuned or len(panel.comparison.scored) > 1]
    shows_every_point = sum(len(panel.entries) for panel in tables) == len(summary.items)
    is_drawn_already = any(panel.chart and [panel.chart.x_title] == sweep.axes for panel in tables)
    axis = view.axis if view.axis in sweep.axes else next(iter(sweep.axes), None)
    page = ExperimentPage(
        experiment=experiment,
        overview=overview_of(experiment),
        sweep=sweep,
        is_tuned=is_tuned,
        panels=shown,
        tables=tables,
        unit=unit_of(summary.metric),
        caveats=caveats(summary.comparisons, summary.items),
        why_no_score=why_no_score(summary.items, summary.metric),
        role_choices=_role_choices(summary),
        csv_query=urlencode({"format": "csv"} | {role: getattr(view, role) for role in ROLES}, doseq=True),
        standings=sweep.standings()[:MOST_STANDINGS] if sweep.paths and not shows_every_point else [],
        trials=[(item, trial) for item in summary.items for trial in item.trials],
        sick_runs=[run for run in experiment.runs if run.health in ("warning", "error")],
        score_chart=sweep.score_chart(axis) if axis and summary.ranking and not is_drawn_already else None,
        curves=mean_curves(session, sweep, view.metric or telling_metric(session, experiment.runs)),
        series=series_of(session, experiment.runs),
        runs=run_list(session, view, experiment_id),
    )
    return render(request, "experiment.html", page)


def _role_choices(summary: Summary) -> dict[str, dict[Role, dict[Role, list[str]]]]:
    """Each query states every role, so that changing one leaves the others as they are shown."""
    return {
        path: {
            role: {each: paths_with(summary.roles | {path: role}, each) for each in ROLES} for role in ROLES
        }
        for path in summary.roles
        if len(summary.roles) > 1 and path not in ALWAYS_SEPARATE
    }
