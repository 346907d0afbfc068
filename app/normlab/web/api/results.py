"""Routes that read what a run has recorded."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from normlab.diagnosis import Diagnosis
from normlab.errors import Conflict, Invalid, NotFound, TooLarge
from normlab.records import ConfusionMatrix, Evaluation
from normlab.schema.answers import (
    ActivationHistory,
    Curves,
    LayerHistory,
    Metrics,
    Network,
    Page,
    RecordedLayer,
)
from normlab.service.describe import diagnosis_of
from normlab.service.experiments import data_facts
from normlab.service.sources import plan_of
from normlab.service.store import activations, logs, metrics, statistics, tables
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.experiments import find_experiment
from normlab.service.store.runs import find_run
from normlab.text import printable
from normlab.web.dependencies import FoundRun, Reading
from normlab.web.problems import problems

router = APIRouter(prefix="/runs/{run_id}", tags=["Results"], responses=problems(NotFound))
curves_router = APIRouter(tags=["Results"], responses=problems(NotFound, TooLarge))

MAX_CURVE_RUNS = 1000
MAX_CURVE_POINTS = 2_000_000

SeriesNames = Annotated[
    list[str] | None, Query(description="Series to return; all by default.", max_length=100)
]
MaxPoints = Annotated[int, Query(ge=1, le=100_000)]
Id = Annotated[int, Field(ge=0, le=LARGEST_INTEGER)]


@curves_router.get("/curves")
def get_curves(
    session: Reading,
    run: Annotated[list[Id] | None, Query(description="Runs' ids.", max_length=MAX_CURVE_RUNS)] = None,
    experiment: Annotated[Id | None, Query(description="An experiment's id, for all of its runs.")] = None,
    name: SeriesNames = None,
    max_points: MaxPoints = 1000,
) -> Curves:
    """Many runs' series in one answer, each thinned as a run's `metrics` are."""
    run_ids = [find_run(session, run_id).id for run_id in run or ()]
    if experiment is not None:
        run_ids += [each.id for each in find_experiment(session, experiment).runs]
    if not run_ids:
        raise Invalid.at("run", "Name at least one `run`, or an `experiment`.")

    curves, points = {}, 0
    for run_id in dict.fromkeys(run_ids):
        curves[run_id] = metrics.read(session, run_id, max_points=max_points, names=name or ())
        points += sum(len(series.steps) for series in curves[run_id].values())
        if points > MAX_CURVE_POINTS:
            raise TooLarge(
                f"That is over {MAX_CURVE_POINTS:,} points. Ask for fewer runs, series or `max_points`."
            )
    return Curves(runs=curves)


@router.get("/metrics")
def get_metrics(
    run: FoundRun, session: Reading, name: SeriesNames = None, max_points: MaxPoints = 1000
) -> Metrics:
    """`train/loss`, `val/loss`, `lr` and scores such as `val/accuracy`, or what a tracked run logged.

    A longer series is thinned to each stretch's lowest and highest point, so that a spike survives.
    """
    return Metrics(series=metrics.read(session, run.id, max_points=max_points, names=name or ()))


@router.get("/statistics")
def list_statistics(run: FoundRun, session: Reading) -> Page[RecordedLayer]:
    """The normalization layers whose statistics are recorded, in the network's order."""
    return Page(items=statistics.list_layers(session, run.id))


@router.get("/statistics/{layer:path}")
def get_statistics(run: FoundRun, layer: str, session: Reading) -> LayerHistory:
    """One layer at step 0, at the last step and at about 50 steps between."""
    history = statistics.read_history(session, run.id, layer)
    measured = run.measurements.layers if run.measurements else []
    if truth := next((each for each in measured if each.layer == layer), None):
        history.true_mean, history.true_var = truth.true_mean, truth.true_var
        history.diagnosed_mean, history.diagnosed_var = truth.running_mean, truth.running_var
    return history


@router.get("/activations")
def get_activations(run: FoundRun, session: Reading) -> ActivationHistory:
    """Through training: the size of each norm's input and gradient, and each attention's largest logit."""
    return activations.read_history(session, run.id)


@router.get("/diagnosis", responses=problems(Conflict))
def get_diagnosis(run: FoundRun) -> Diagnosis:
    """What the running statistics say about a run that succeeded or diverged, the root cause first."""
    if diagnosis := diagnosis_of(run):
        return diagnosis
    if run.kind != "trained":
        raise Conflict(f"Run {run.id} has no diagnosis: its script makes one with `run.diagnose(...)`.")
    raise _not_measured(run, "A diagnosis is made when a run succeeds or diverges")


@router.get(
    "/confusion-matrix/sparse",
    name="get_sparse_confusion_matrix",
    responses=problems(Conflict),
    response_model_exclude={"counts"},
)
@router.get("/confusion-matrix", responses=problems(Conflict))
def get_confusion_matrix(run: FoundRun) -> ConfusionMatrix:
    """The best checkpoint's predictions on the test split. `/sparse` leaves out the grid, `counts`."""
    if run.kind != "trained":
        raise _tracked(run, "test split")
    if run.confusion_matrix is None and run.results:
        raise Conflict(
            f"Run {run.id} is a regression, which has no classes. Its `evaluation` has its errors."
        )
    if run.confusion_matrix is None:
        raise _not_measured(run, "The test split is scored when a run succeeds")
    return run.confusion_matrix


@router.get("/evaluation", responses=problems(Conflict))
def get_evaluation(run: FoundRun) -> Evaluation:
    """Where the best checkpoint goes wrong on the test split: by class, by threshold and by sample."""
    if run.kind != "trained":
        raise _tracked(run, "test split")
    if run.evaluation is None:
        raise _not_measured(run, "The test split is scored when a run succeeds")
    return run.evaluation


@router.get("/network", responses=problems(Conflict))
def get_network(run: FoundRun, session: Reading) -> Network:
    """Each layer with its output shape and parameter count."""
    if run.kind != "trained" or run.dataset is None:
        raise _tracked(run, "network")
    network = plan_of(session, run, data_facts(session, run.dataset))
    return Network(layers=network.describe(), parameter_count=network.parameter_count)


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(
    run: FoundRun,
    session: Reading,
    response: Response,
    after: Annotated[
        int, Query(ge=0, le=LARGEST_INTEGER, description="The `X-Last-Line` of an earlier answer.")
    ] = 0,
) -> str:
    """The training log, with times in UTC."""
    lines = logs.read(session, run.id, after)
    response.headers["X-Last-Line"] = str(lines[-1].id if lines else after)
    return printable("".join(f"{line.at:%Y-%m-%d %H:%M:%S} {line.message}\n" for line in lines))


def _tracked(run: tables.Run, what: str) -> Conflict:
    cause = "is tracked" if run.kind == "tracked" else "runs a script"
    return Conflict(f"Run {run.id} {cause}, so the service does not know its {what}.")


def _not_measured(run: tables.Run, rule: str) -> Conflict:
    return Conflict(f"{rule}; the status of run {run.id} is {run.status}.")
