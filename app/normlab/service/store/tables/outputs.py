"""What a run records and saves, and the jobs that use its checkpoints."""

from datetime import datetime
from typing import Any

from sqlalchemy import (
    ForeignKey,
    Index,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from normlab.records import (
    CheckpointRef,
    PredictionError,
    PredictionSummary,
    ResultFormat,
    Scores,
    StoredFile,
)
from normlab.schema.events import ActivationsRecorded
from normlab.service.store.columns import Id, Serialized, now
from normlab.service.store.tables.base import NEVER_REUSE_IDS, Job, Owned, Table, job_invariants, run_key


class MetricBlock(Table):
    """Consecutive points of one series, packed as `metrics.POINT`."""

    __tablename__ = "metric_blocks"

    run_id: Mapped[int] = run_key(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    first_step: Mapped[int] = mapped_column(primary_key=True)
    last_step: Mapped[int]
    points: Mapped[bytes]


class LayerSnapshot(Table):
    """One layer's statistics at one step: float32 vectors by name, in the safetensors format."""

    __tablename__ = "layer_snapshots"

    run_id: Mapped[int] = run_key(primary_key=True)
    layer: Mapped[str] = mapped_column(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int]
    type: Mapped[str]
    channels: Mapped[int]
    vectors: Mapped[bytes]


class ActivationReading(Table):
    __tablename__ = "activation_readings"

    run_id: Mapped[int] = run_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    record: Mapped[ActivationsRecorded] = mapped_column(Serialized(ActivationsRecorded))


class LogLine(Table):
    __tablename__ = "log_lines"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(Id, primary_key=True)
    run_id: Mapped[int] = run_key(primary_key=False)
    at: Mapped[datetime] = mapped_column(default=now())
    message: Mapped[str]


class Checkpoint(Table):
    __tablename__ = "checkpoints"

    run_id: Mapped[int] = run_key(primary_key=True)
    ref: Mapped[CheckpointRef] = mapped_column(Text, primary_key=True)
    step: Mapped[int]
    scores: Mapped[Scores] = mapped_column(Serialized(Scores))
    folder: Mapped[str]
    files: Mapped[list[StoredFile]]


class ResumeState(Table):
    __tablename__ = "resume_states"

    run_id: Mapped[int] = run_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    folder: Mapped[str]
    files: Mapped[list[StoredFile]]


_IS_CURRENT = text("is_current")


class Publication(Owned):
    """One version of a published model. Its owner is the name's."""

    __tablename__ = "publications"
    __table_args__ = (
        Index(
            "ix_publications_current",
            "name",
            unique=True,
            sqlite_where=_IS_CURRENT,
            postgresql_where=_IS_CURRENT,
        ),
    )

    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True)
    # None once it is withdrawn. The row stays, so that its number never means another model.
    run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id"), index=True)
    ref: Mapped[CheckpointRef] = mapped_column(Text)
    is_current: Mapped[bool]
    created_at: Mapped[datetime] = mapped_column(default=now())


class Export(Job):
    """A checkpoint that is to get a model.onnx."""

    __tablename__ = "exports"
    __table_args__ = (*job_invariants(), UniqueConstraint("run_id", "ref"), NEVER_REUSE_IDS)
    noun = "export"

    run_id: Mapped[int] = run_key(primary_key=False)
    ref: Mapped[CheckpointRef] = mapped_column(Text)
    error: Mapped[PredictionError | None] = mapped_column(Serialized(PredictionError))


class Prediction(Job):
    """A file of new data on its way through one of a run's checkpoints."""

    __tablename__ = "predictions"
    __table_args__ = (*job_invariants(), Index("ix_predictions_queue", "status", "id"), NEVER_REUSE_IDS)
    noun = "prediction"

    run_id: Mapped[int] = run_key(primary_key=False)
    ref: Mapped[CheckpointRef] = mapped_column(Text)
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    keep_seconds: Mapped[float]
    folder: Mapped[str]
    input_name: Mapped[str]
    input_bytes: Mapped[int]
    input_sha256: Mapped[str]
    options: Mapped[dict[str, Any]]
    format: Mapped[ResultFormat] = mapped_column(Text)

    # The attempt in hand. While the run trains, each attempt may find newer weights under `ref`.
    step: Mapped[int | None]
    device: Mapped[str | None]
    rows: Mapped[int | None]
    rows_done: Mapped[int] = mapped_column(default=0)

    result: Mapped[StoredFile | None] = mapped_column(Serialized(StoredFile))
    summary: Mapped[PredictionSummary | None] = mapped_column(Serialized(PredictionSummary))
    error: Mapped[PredictionError | None] = mapped_column(Serialized(PredictionError))
