"""Every change of a prediction's or an export's status but the claim. The caller has locked the job."""

from normlab.errors import Conflict
from normlab.records import (
    FINISHED,
    InterruptionCause,
    PredictionError,
    PredictionSummary,
    Status,
    StoredFile,
)
from normlab.service.queue.transitions import count_crash, set_status
from normlab.service.store.tables import Export, Prediction


def cancel(prediction: Prediction) -> None:
    if prediction.status in FINISHED:
        raise Conflict(f"Prediction {prediction.id} cannot be cancelled: its status is {prediction.status}.")
    if prediction.status == "running":
        prediction.stop_request = "cancel"
    else:
        set_status(prediction, "cancelled")


def succeed(prediction: Prediction, summary: PredictionSummary, result: StoredFile) -> None:
    prediction.summary, prediction.result = summary, result
    prediction.rows = prediction.rows_done = summary.rows
    set_status(prediction, "succeeded")


def fail(prediction: Prediction | Export, error: PredictionError) -> None:
    prediction.error = error
    set_status(prediction, "failed")


def interrupt(prediction: Prediction | Export, cause: InterruptionCause, explanation: str) -> None:
    """End an attempt that did not finish. The next one starts from the first row."""
    is_cancelled = prediction.stop_request == "cancel"
    if not is_cancelled and count_crash(prediction, cause):
        message = f"It crashed {prediction.crashes_in_a_row} times in a row. {explanation}"
        fail(prediction, PredictionError(code="crashed", message=message))
    else:
        status: Status = "cancelled" if is_cancelled else "queued"
        if isinstance(prediction, Prediction):
            prediction.rows_done = 0
        set_status(prediction, status)
