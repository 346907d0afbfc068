"""Stores what a run reports, whether a worker trains it or its user does. The caller has locked the run."""

from collections.abc import Iterable

from sqlalchemy.orm import Session

from normlab.diagnosis import Measurements
from normlab.records import (
    CheckpointRef,
    ConfusionMatrix,
    Evaluation,
    Jackknife,
    Results,
    RunError,
    Scores,
    StoredFile,
)
from normlab.schema.events import ActivationsRecorded, Logged, Progress, Started, StatisticsRecorded
from normlab.service.describe import diagnosis_of
from normlab.service.queue import transitions
from normlab.service.store import activations, logs, metrics, statistics
from normlab.service.store.tables import Checkpoint, Run


def record(
    session: Session,
    run: Run,
    *events: Started | Progress | StatisticsRecorded | ActivationsRecorded | Logged,
) -> None:
    statistics.record(session, run.id, [each for each in events if isinstance(each, StatisticsRecorded)])
    activations.record(session, run.id, [each for each in events if isinstance(each, ActivationsRecorded)])
    for event in events:
        match event:
            case Started():
                run.device, run.backend, run.versions = event.device, event.backend, event.versions
                run.provenance = event.provenance
            case Progress():
                run.rewrites += metrics.extend(session, run.id, event.series)
                if event.step >= run.step:
                    run.step = event.step
                    run.seconds_left = event.seconds_left if run.status == "running" else None
            case Logged():
                logs.write(session, run.id, event.message)


def keep_checkpoint(
    session: Session,
    run: Run,
    refs: Iterable[CheckpointRef],
    *,
    step: int,
    scores: Scores,
    folder: str,
    files: list[StoredFile],
) -> None:
    """Name a folder that is already in storage, in place of whatever had these names."""
    for ref in refs:
        session.merge(
            Checkpoint(run_id=run.id, ref=ref, step=step, scores=scores, folder=folder, files=files)
        )


def succeed(
    session: Session,
    run: Run,
    results: Results,
    matrix: ConfusionMatrix | None,
    evaluation: Evaluation,
    measurements: Measurements,
    jackknife: Jackknife | None = None,
) -> None:
    run.keep_results(results)
    run.confusion_matrix, run.evaluation, run.jackknife = matrix, evaluation, jackknife
    _keep_measurements(session, run, measurements)
    transitions.succeed(session, run)


def fail(session: Session, run: Run, error: RunError, measurements: Measurements | None) -> None:
    if measurements is not None:
        _keep_measurements(session, run, measurements)
    transitions.fail(session, run, error)


def update_health(run: Run) -> None:
    diagnosis = diagnosis_of(run)
    run.health = diagnosis.health if diagnosis else None


def _keep_measurements(session: Session, run: Run, measurements: Measurements) -> None:
    run.measurements, run.instabilities = measurements, activations.review(session, run.id)
    update_health(run)
