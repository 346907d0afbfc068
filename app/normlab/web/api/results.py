"""Routes that read what a run has recorded."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse

from normlab.answers import LayerHistory, Metrics, Network, Page, RecordedLayer
from normlab.diagnosis import Diagnosis, diagnose
from normlab.errors import Conflict, NotFound
from normlab.records import ConfusionMatrix
from normlab.service.experiments import data_facts
from normlab.service.store import logs, metrics, statistics, tables
from normlab.spec import Spec, plan_network
from normlab.web.dependencies import FoundRun, Reading
from normlab.web.problems import problems

router = APIRouter(prefix="/runs/{run_id}", tags=["Results"], responses=problems(NotFound))


@router.get("/metrics")
def get_metrics(
    run: FoundRun,
    session: Reading,
    name: Annotated[
        list[str] | None, Query(description="Series to return; all by default.", max_length=100)
    ] = None,
    max_points: Annotated[int, Query(ge=1, le=100_000)] = 1000,
) -> Metrics:
    """`train/loss`, `train/accuracy`, `val/loss`, `val/accuracy` and `lr`.

    A longer series is thinned to each stretch's lowest and highest point, so that a spike survives.
    """
    return Metrics(series=metrics.read(session, run.id, max_points=max_points, names=name or ()))


@router.get("/statistics")
def list_statistics(run: FoundRun, session: Reading) -> Page[RecordedLayer]:
    """The normalization layers whose statistics are recorded, in the network's order."""
    return Page(items=statistics.list_layers(session, run.id))


@router.get("/statistics/{layer}")
def get_statistics(run: FoundRun, layer: str, session: Reading) -> LayerHistory:
    """One layer at step 0, at the last step and at about 50 steps between."""
    history = statistics.read_history(session, run.id, layer)
    measured = run.measurements.layers if run.measurements else []
    if truth := next((each for each in measured if each.layer == layer), None):
        history.true_mean, history.true_var = truth.true_mean, truth.true_var
    return history


@router.get("/diagnosis", responses=problems(Conflict))
def get_diagnosis(run: FoundRun) -> Diagnosis:
    """What the running statistics say about a run that succeeded or diverged, the root cause first."""
    if run.measurements is None:
        raise _not_measured(run, "A diagnosis is made when a run succeeds or diverges")
    return diagnose(Spec.model_validate(run.spec), run.measurements)


@router.get("/confusion-matrix", responses=problems(Conflict))
def get_confusion_matrix(run: FoundRun) -> ConfusionMatrix:
    """The best checkpoint's predictions on the test split."""
    if run.confusion_matrix is None:
        raise _not_measured(run, "The test split is scored when a run succeeds")
    return run.confusion_matrix


@router.get("/network")
def get_network(run: FoundRun, session: Reading) -> Network:
    """Each layer with its output shape and parameter count."""
    network = plan_network(Spec.model_validate(run.spec).network, data_facts(session, run.dataset))
    return Network(layers=network.describe(), parameter_count=network.parameter_count)


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(run: FoundRun, session: Reading) -> str:
    """The training log, with times in UTC."""
    return "".join(f"{line.at:%Y-%m-%d %H:%M:%S} {line.message}\n" for line in logs.read(session, run.id))


def _not_measured(run: tables.Run, rule: str) -> Conflict:
    return Conflict(f"{rule}; the status of run {run.id} is {run.status}.")
