"""Published models and exports, as the API takes and returns them."""

from datetime import datetime
from typing import Any

from pydantic import Field

from normlab.records import RECOMMENDED, CheckpointRef, PredictionSummary, Record, Status, StoredFile
from normlab.schema.answers import FromRow
from normlab.schema.tags import Request

MODEL_NAME = r"[A-Za-z][A-Za-z0-9_.-]{0,99}"
"""It starts with a letter, so that it is never taken for a run's id."""
ONNX_FILE = "model.onnx"


class NewPublication(Request):
    name: str
    run_id: int = Field(ge=0, lt=2**63)
    ref: str = RECOMMENDED
    """The checkpoint: `recommended`, `best`, `last`, `recalibrated`, `adapted` or a step."""


class Publication(FromRow):
    name: str
    version: int
    is_current: bool
    """Whether the bare name means this version."""
    run_id: int
    ref: CheckpointRef
    owner: str
    """Of the name: whoever published its first version."""
    created_at: datetime

    @property
    def label(self) -> str:
        return f"{self.name}@{self.version}"


class PredictedRows(Record):
    model: str = Field(examples=["churn@3"])
    rows: list[dict[str, Any]]
    """One for each row or image, in order, with the columns of a prediction's result."""
    summary: PredictionSummary


class Export(Record):
    status: Status
    """`queued`, `running` or `succeeded`. A failure is a 409."""
    waiting_for: str | None = None
    file: StoredFile | None = None
    """Once it has succeeded. It is then among the checkpoint's files."""
