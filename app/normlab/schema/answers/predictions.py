"""A prediction for new data."""

from datetime import datetime

from pydantic import Field

from normlab.errors import Invalid, NormlabError, TooLarge
from normlab.records import (
    CheckpointRef,
    PredictionError,
    PredictionSummary,
    ResultFormat,
    Status,
    StopRequest,
    StoredFile,
)
from normlab.schema.answers.base import FromRow
from normlab.schema.tags import ADMIN


class Prediction(FromRow):
    """A request to predict for new data, with its progress and its outcome."""

    id: int
    run_id: int
    owner: str = ADMIN
    ref: CheckpointRef
    step: int | None
    """Of the checkpoint's weights, once a worker has taken them."""
    name: str = Field(validation_alias="input_name")
    """Of the data."""
    format: ResultFormat
    status: Status
    """As a run's, but never `paused`."""
    stop_request: StopRequest | None
    waiting_for: str | None = None
    attempt: int
    worker: str | None
    device: str | None
    rows: int | None
    """Null until the data has been read."""
    rows_done: int
    summary: PredictionSummary | None
    result: StoredFile | None
    error: PredictionError | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = None
    """When it will be removed with its result. Null until it has finished."""


def error_of(error: PredictionError) -> NormlabError:
    """What `normlab.load(…).predict` would have raised."""
    if error.code == "invalid":
        return Invalid.at("file", error.message)
    return (TooLarge if error.code == "too_large" else NormlabError)(error.message)
