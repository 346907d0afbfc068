"""A run's page: whether it is healthy, how it trained, and where its model is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.diagnosis import Diagnosis
from normlab.schema import answers
from normlab.scores.metrics import LOSS
from normlab.service.describe import describe_run, diagnosis_of
from normlab.service.experiments import data_facts
from normlab.service.scores import recommended_first
from normlab.service.sources import plan_of
from normlab.service.store.checkpoints import list_checkpoints
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.tables import Checkpoint, LogLine, Run
from normlab.service.store.workers import list_workers
from normlab.spec import Document, NetworkPlan, Shape, Spec, apply_patch
from normlab.spec.tasks import TASKS
from normlab.web.dependencies import FoundRun, Reading
from normlab.web.pages.activations import ActivationChart, activation_charts
from normlab.web.pages.charts import METRIC_TITLES, Line, LineChart
from normlab.web.pages.evaluation import Confusion, EvaluationView, evaluation_view, most_confused
from normlab.web.pages.layers import LayerView, layer_view
from normlab.web.pages.predicting import PredictingView, predicting_view
from normlab.web.pages.rendering import render
from normlab.web.pages.script import ScriptView, script_view
from normlab.web.pages.series import MOST_CHARTS, tracked_curves
from normlab.web.pages.styles import NEUTRAL, run_style

router = APIRouter()

LOG_LINES = 300
RERUNS_SEARCHED = 20


@dataclass(frozen=True)
class RunPage:
    run: answers.Run
    origin_run_id: int | None
    can_open_start: bool
    """Whether the run that it started from still exists."""
    is_abandoned: bool
    """Whether its worker has gone while it was training."""
    diagnosis: Diagnosis | None
    fixed_by: list[int | None]
    """For each finding, the newest rerun that has its fix."""
    log_loss: bool
    curves: list[LineChart]
    curves_left_out: int
    layers: LayerView | None
    activations: list[ActivationChart]
    checkpoints: Sequence[Checkpoint]
    """The recommended one first."""
    input_shape: Shape
    network: NetworkPlan | None
    """Unknown of a tracked run."""
    confusion: Confusion | None
    evaluation: EvaluationView | None
    predicting: PredictingView | None
    script: ScriptView | None
    log: Sequence[LogLine]

    @property
    def splits_lost_to_baseline(self) -> list[str]:
        """The diagnosis asks only that it beats a constant, which is too little of a forecast."""
        results, metric = self.run.results, self.run.metric
        if results is None or metric is None:
            return []
        name, gain = metric.name, metric.gain
        splits = {
            "validation": (results.baseline.val, results.scores.val),
            "test": (results.baseline.test, results.scores.test),
        }
        return [
            split
            for split, (baseline, scores) in splits.items()
            if name in baseline and name in scores and gain(baseline[name], scores[name]) <= 0
        ]

    def files(self, ref: str) -> list[str]:
        return [file.name for each in self.checkpoints if each.ref == ref for file in each.files]


@router.get("/runs/{run_id}")
def show_run(
    run: FoundRun,
    request: Request,
    session: Reading,
    layer: str | None = None,
    loss: Literal["linear", "log"] = "linear",
    series: str = "",
    prediction: Annotated[int | None, Query(ge=0, le=LARGEST_INTEGER)] = None,
) -> Response:
    facts = data_facts(session, run.dataset) if run.dataset and run.kind == "trained" else None
    log_loss = loss == "log"
    curves = (
        _curves(run, facts.task, log_loss=log_loss)
        if facts
        else tracked_curves(run, series, log_loss=log_loss)
    )
    diagnosis, evaluation = diagnosis_of(run), run.evaluation
    blamed = next((finding.layer for finding in diagnosis.findings), None) if diagnosis else None
    described = describe_run(session, run)
    page = RunPage(
        run=described,
        origin_run_id=run.experiment.origin_run_id,
        can_open_start=bool(described.started_from and session.get(Run, described.started_from.run_id)),
        is_abandoned=run.status == "running"
        and all(each.name != run.worker for each in list_workers(session)),
        diagnosis=diagnosis,
        fixed_by=_fixed_by(session, described, diagnosis) if diagnosis else [],
        log_loss=log_loss,
        curves=curves[:MOST_CHARTS],
        curves_left_out=len(curves[MOST_CHARTS:]),
        layers=layer_view(session, run, layer or blamed),
        activations=activation_charts(session, run, layer or blamed),
        checkpoints=recommended_first(run, list_checkpoints(session, run.id)),
        input_shape=facts.shape if facts else (),
        network=plan_of(session, run, facts) if facts else None,
        confusion=most_confused(run.confusion_matrix) if run.confusion_matrix else None,
        evaluation=evaluation_view(evaluation, run_style(run.id)) if evaluation else None,
        predicting=predicting_view(session, run, prediction) if facts else None,
        script=script_view(session, run) if run.script else None,
        log=_end_of_log(session, run.id),
    )
    return render(request, "run.html", page)


def _fixed_by(session: Session, run: answers.Run, diagnosis: Diagnosis) -> list[int | None]:
    def unnamed(document: Document) -> Spec:
        return Spec.model_validate(document | {"name": None})

    if run.kind != "trained":
        return [None] * len(diagnosis.findings)
    newest_first = select(Run.id, Run.spec).where(Run.id.in_(run.reruns[-RERUNS_SEARCHED:])).order_by(-Run.id)
    reruns = {run_id: unnamed(spec) for run_id, spec in session.execute(newest_first)}
    fixed = (
        unnamed(apply_patch(run.spec, each.fix)) if each.fix and reruns else None
        for each in diagnosis.findings
    )
    return [next((run_id for run_id, spec in reruns.items() if spec == wanted), None) for wanted in fixed]


def _curves(run: Run, task: str, *, log_loss: bool) -> list[LineChart]:
    """Without their points: those come over the event stream, under the lines' names."""
    style = run_style(run.id)

    def both_splits(measure: str) -> list[Line]:
        return [
            Line(name=f"train/{measure}", style=NEUTRAL, faint=True),
            Line(name=f"val/{measure}", style=style),
        ]

    loss_title = "Loss, log scale" if log_loss else "Loss"
    default = TASKS[task].followed_metric()
    metric = default if run.metric is None or run.metric == LOSS else run.metric
    lines = both_splits(metric.name) if metric == default else [Line(name=f"val/{metric.name}", style=style)]
    title = metric.title if metric == default else METRIC_TITLES[f"val/{metric.name}"]
    return [
        LineChart(title=loss_title, lines=both_splits("loss"), log_y=log_loss),
        LineChart(title=title, lines=lines, percent=metric.percent),
        LineChart(title="Learning rate", lines=[Line(name="lr", style=style)], y_include=[0]),
    ]


def _end_of_log(session: Session, run_id: int) -> Sequence[LogLine]:
    newest_first = select(LogLine).filter_by(run_id=run_id).order_by(LogLine.id.desc())
    return session.scalars(newest_first.limit(LOG_LINES)).all()[::-1]
