"""What users do to predictions: ask for one, look at it, cancel it and delete it."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import Field
from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.datasets.options import ReadingOptions
from normlab.errors import Conflict, Invalid, NotFound, Unavailable
from normlab.limits import setting_name
from normlab.predictions.generation import Generation
from normlab.records import CheckpointRef, ResultFormat
from normlab.schema import answers
from normlab.service import datasets, quotas
from normlab.service.context import Service
from normlab.service.deleting import delete_with_files
from normlab.service.describe import NO_WORKER
from normlab.service.queue import prediction_transitions
from normlab.service.scores import recommended_first
from normlab.service.scratch import scratch_folder
from normlab.service.store import discards
from normlab.service.store import predictions as stored
from normlab.service.store.checkpoints import find_checkpoint, list_checkpoints
from normlab.service.store.files import describe_files
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Prediction
from normlab.service.store.workers import list_workers

SECONDS_IN_AN_HOUR = 3600
GENERATING = {"generates": True}
"""The stored options of a prediction whose data is a `Generation`."""


class PredictionRequest(ReadingOptions):
    ref: str | None = None
    """The checkpoint: `best`, `last`, `recalibrated`, `adapted` or a step. Default: the recommended one."""
    format: ResultFormat = "csv"
    """Of the result: CSV, or a JSON object on each line."""
    name: str = Field(default="data", min_length=1, max_length=1000)
    """What to call the data. A single image's name is carried into the result."""

    def stored_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(ReadingOptions.model_fields), exclude_defaults=True)


class _GenerationRequest(PredictionRequest):
    def stored_options(self) -> dict[str, Any]:
        return GENERATING


def _choose_checkpoint(session: Session, run_id: int, ref: str | None) -> CheckpointRef:
    run = find_run(session, run_id)
    if run.kind != "trained":
        raise Conflict(f"Run {run_id} cannot predict: only its own script has its network.")
    if ref is not None:
        return find_checkpoint(session, run_id, ref).ref
    if checkpoints := recommended_first(run, list_checkpoints(session, run_id)):
        return checkpoints[0].ref
    raise Conflict(f"Run {run_id} cannot predict: it has no checkpoint, and its status is {run.status}.")


def admit(service: Service, run_id: int, ref: str | None) -> CheckpointRef:
    """The checkpoint to predict with. It refuses what it can before any data has been read."""
    with service.database.reading() as session:
        chosen = _choose_checkpoint(session, run_id, ref)
        waiting = session.execute(select(func.count()).where(Prediction.status == "queued")).scalar_one()
    if waiting >= service.settings.max_queued_predictions:
        raise Unavailable(
            f"{waiting:,} predictions are waiting for a worker, which is the limit "
            f"({setting_name('max_queued_predictions')}). Try again later."
        )
    return chosen


def submit(
    service: Service,
    run_id: int,
    upload: Path,
    request: PredictionRequest,
    idempotency_key: str | None = None,
) -> int:
    """Queue a prediction, and return its id. The folder `upload` holds `INPUT_FILE`, and moves to storage."""
    (data,) = describe_files(upload)
    if not data.size:
        raise Invalid.at("file", "There is no data. Send a file, or rows as JSON.")
    quotas.require_room(service, data.size)
    prediction = Prediction(
        run_id=run_id,
        ref=admit(service, run_id, request.ref),
        idempotency_key=service.caller.own_key(idempotency_key),
        owner=service.caller.name,
        keep_seconds=service.settings.prediction_hours * SECONDS_IN_AN_HOUR,
        folder=stored.new_folder(),
        input_name=request.name,
        input_bytes=data.size,
        input_sha256=data.sha256,
        options=request.stored_options(),
        format=request.format,
    )
    input_folder = stored.input_folder(prediction)
    discards.put_provisionally(service.database, service.storage, upload, input_folder)
    try:
        with service.database.writing() as session:
            discards.keep(session, input_folder)
            session.add(prediction)
    except IntegrityError:
        discards.remove_early(service.storage, [prediction.folder])
        return _submitted_earlier(service, prediction, request.ref)
    service.reconciler.nudge()
    return prediction.id


def submit_generation(service: Service, run_id: int, generation: Generation, ref: str | None) -> int:
    """Queue it as a prediction of one row, and return that one's id."""
    admit(service, run_id, ref)
    with service.database.reading() as session:
        task = datasets.find(session, find_run(session, run_id).dataset or "").manifest.get("task")
    if task != "text":
        raise Conflict(f"Run {run_id} cannot generate: it was not trained on text. It can predict.")
    with scratch_folder(service.settings) as scratch:
        (upload := scratch / "upload").mkdir()
        (upload / stored.INPUT_FILE).write_text(generation.model_dump_json(), encoding="utf-8")
        return submit(service, run_id, upload, _GenerationRequest(ref=ref, name="Generated text"))


def cancel(service: Service, prediction_id: int) -> None:
    with service.database.writing() as session:
        prediction = _take(service, session, prediction_id, "cancelled")
        prediction_transitions.cancel(prediction)
    stored.remove_all_but_result(service.storage, prediction)


def delete(service: Service, prediction_id: int) -> None:
    """One that is running stops by itself, as its lease goes with its row."""

    def delete_row(session: Session) -> list[str]:
        session.delete(prediction := _take(service, session, prediction_id, "deleted"))
        return [prediction.folder]

    delete_with_files(service, delete_row)


def describe(session: Session, rows: Sequence[Prediction]) -> list[answers.Prediction]:
    lacks_worker = any(row.status == "queued" for row in rows) and not list_workers(session)
    described = [answers.Prediction.model_validate(row) for row in rows]
    for answer, row in zip(described, rows, strict=True):
        answer.waiting_for = NO_WORKER if lacks_worker and row.status == "queued" else None
        answer.expires_at = row.finished_at + timedelta(seconds=row.keep_seconds) if row.finished_at else None
    return described


def _take(service: Service, session: Session, prediction_id: int, action: str) -> Prediction:
    prediction = stored.find_prediction(session, prediction_id, lock=True)
    service.caller.require_own(prediction, f"Prediction {prediction_id}")
    service.caller.audit(session, action, f"prediction {prediction_id}", f"of {prediction.owner}")
    return prediction


def _submitted_earlier(service: Service, refused: Prediction, ref: str | None) -> int:
    same_key = select(Prediction).filter_by(idempotency_key=refused.idempotency_key)
    with service.database.reading() as session:
        earlier = session.scalar(same_key) if refused.idempotency_key is not None else None
    if earlier is None:
        raise NotFound(f"Run {refused.run_id} was deleted while the data was being stored.")
    # The recommended checkpoint may have changed since.
    fields = ("run_id", "input_sha256", "options", "format", *(["ref"] if ref else []))
    if any(getattr(earlier, field) != getattr(refused, field) for field in fields):
        message = f"This key was used for prediction {earlier.id}, whose request differs. Send a new key."
        raise Invalid.at("Idempotency-Key", message)
    return earlier.id
