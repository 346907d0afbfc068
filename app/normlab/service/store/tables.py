"""The schema. A change here needs a migration; a test holds the two together."""

import math
from datetime import datetime
from typing import Any, ClassVar, get_args

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    MetaData,
    Text,
    false,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, validates

from normlab.comparison.tuning.trials import TrialResult
from normlab.diagnosis import Diagnosis, Finding, Health, Measurements
from normlab.records import (
    Backend,
    CheckpointRef,
    ConfusionMatrix,
    DeviceReport,
    Evaluation,
    InterruptionCause,
    Jackknife,
    PredictionError,
    PredictionSummary,
    ResultFormat,
    Results,
    RunError,
    RunKind,
    Scores,
    Status,
    StopRequest,
    StoredFile,
)
from normlab.schema.events import ActivationsRecorded
from normlab.scores.metrics import ACCURACY, Metric
from normlab.service.store.columns import Id, Instant, Prose, Serialized, SortedProse, now
from normlab.spec.architecture import Architecture
from normlab.text import caseless

NEVER_REUSE_IDS = {"sqlite_autoincrement": True}


class Table(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        int: BigInteger,
        float: Double,
        str: Prose,
        datetime: Instant,
        dict[str, Any]: JSON,
        list[StoredFile]: Serialized(list[StoredFile]),
    }


def _run_id(*, primary_key: bool) -> Mapped[int]:
    key = ForeignKey("runs.id", ondelete="CASCADE")
    return mapped_column(key, primary_key=primary_key, index=not primary_key)


class Dataset(Table):
    __tablename__ = "datasets"

    name: Mapped[str] = mapped_column(primary_key=True)
    content_hash: Mapped[str]
    manifest: Mapped[dict[str, Any]]
    options: Mapped[dict[str, Any]]
    folder: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now())
    damaged: Mapped[bool] = mapped_column(default=False, server_default=false())


class Model(Table):
    __tablename__ = "models"

    name: Mapped[str] = mapped_column(primary_key=True)
    content_hash: Mapped[str]
    size: Mapped[int]
    has_trained_statistics: Mapped[bool]
    folder: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now())
    damaged: Mapped[bool] = mapped_column(default=False, server_default=false())
    architecture: Mapped[Architecture] = mapped_column(Serialized(Architecture))


class StartingPoint(Table):
    """A copy of a checkpoint that runs start from, with what they need to know of the run that wrote it."""

    __tablename__ = "starting_points"

    run_id: Mapped[int] = mapped_column(primary_key=True)  # No foreign key: it outlives that run.
    ref: Mapped[CheckpointRef] = mapped_column(Text, primary_key=True)
    step: Mapped[int]
    content_hash: Mapped[str]
    folder: Mapped[str]
    network: Mapped[dict[str, Any]] = mapped_column(deferred=True)
    manifest: Mapped[dict[str, Any]] = mapped_column(deferred=True)


class RunSource(Table):
    """What only a run has that starts from trained weights. The keys keep those from being deleted."""

    __tablename__ = "run_sources"
    __table_args__ = (
        ForeignKeyConstraint(
            ["start_run_id", "start_ref"], ["starting_points.run_id", "starting_points.ref"]
        ),
    )

    run_id: Mapped[int] = _run_id(primary_key=True)
    model: Mapped[str | None] = mapped_column(ForeignKey("models.name"), index=True)
    model_hash: Mapped[str | None]
    start_run_id: Mapped[int | None] = mapped_column(index=True)
    start_ref: Mapped[CheckpointRef | None] = mapped_column(Text)

    starting_point: Mapped[StartingPoint | None] = relationship(viewonly=True)


class ExperimentTag(Table):
    __tablename__ = "experiment_tags"

    experiment_id: Mapped[int] = mapped_column(
        ForeignKey("experiments.id", ondelete="CASCADE"), primary_key=True
    )
    tag: Mapped[str] = mapped_column(primary_key=True, index=True)


class RunTag(Table):
    __tablename__ = "run_tags"

    run_id: Mapped[int] = _run_id(primary_key=True)
    tag: Mapped[str] = mapped_column(primary_key=True, index=True)


_IS_TRACKED = text("kind = 'tracked'")


class Experiment(Table):
    __tablename__ = "experiments"
    __table_args__ = (
        Index(
            "ix_experiments_tracked_name",
            "name",
            unique=True,
            sqlite_where=_IS_TRACKED,
            postgresql_where=_IS_TRACKED,
        ),
        NEVER_REUSE_IDS,
    )

    id: Mapped[int] = mapped_column(Id, primary_key=True)
    name: Mapped[str]
    spec: Mapped[dict[str, Any]]
    warnings: Mapped[list[dict[str, str]]] = mapped_column(JSON)
    # No foreign key: an experiment remembers its origin after that run is deleted.
    origin_run_id: Mapped[int | None] = mapped_column(index=True)
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=now())
    kind: Mapped[RunKind] = mapped_column(Text, default="trained", server_default="trained")
    notes: Mapped[str] = mapped_column(default="", server_default="")
    # For searching and sorting. SQLite knows letter case only in ASCII, and PostgreSQL by its locale.
    caseless_name: Mapped[str] = mapped_column(SortedProse, server_default="")

    # As submitted, if it sweeps or tunes. The defaults in `spec` would not follow a varied field.
    document: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)

    runs: Mapped[list["Run"]] = relationship(
        primaryjoin="and_(Run.experiment_id == Experiment.id, Run.trial.is_(None))",
        back_populates="experiment",
        order_by="Run.id",
        cascade="all, delete-orphan",
        passive_deletes=True,
    )
    trials: Mapped[list["Run"]] = relationship(
        primaryjoin="and_(Run.experiment_id == Experiment.id, Run.trial.is_not(None))",
        order_by="Run.id",
        viewonly=True,
    )
    tag_rows: Mapped[list[ExperimentTag]] = relationship(cascade="all, delete-orphan", passive_deletes=True)

    @property
    def tags(self) -> list[str]:
        return sorted(row.tag for row in self.tag_rows)

    @tags.setter
    def tags(self, tags: list[str]) -> None:
        self.tag_rows = [ExperimentTag(tag=tag) for tag in tags]

    @validates("name")
    def _keep_caseless_name(self, _: str, name: str) -> str:
        self.caseless_name = caseless(name)
        return name


class Job(Table):
    """What a worker claims, and holds by a lease. Each kind of job has a table with these columns."""

    __abstract__ = True
    noun: ClassVar[str]
    """What a log calls a job of this kind."""

    id: Mapped[int] = mapped_column(Id, primary_key=True, sort_order=-1)
    status: Mapped[Status] = mapped_column(Text, default="queued")
    attempt: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    lease_expires_at: Mapped[datetime | None]
    stop_request: Mapped[StopRequest | None] = mapped_column(Text)
    crashes_in_a_row: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[datetime] = mapped_column(default=now())
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    @property
    def log_label(self) -> str:
        return f"{self.noun}={self.id} attempt={self.attempt}"


def _job_invariants() -> tuple[CheckConstraint, ...]:
    return (
        CheckConstraint(f"status IN {get_args(Status)}", name="status"),
        CheckConstraint("(status = 'running') = (lease_expires_at IS NOT NULL)", name="leased_while_running"),
        CheckConstraint("status = 'running' OR stop_request IS NULL", name="stopped_while_running"),
        CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="failed_with_cause"),
    )


class Run(Job):
    __tablename__ = "runs"
    __table_args__ = (*_job_invariants(), NEVER_REUSE_IDS)
    noun = "run"

    experiment_id: Mapped[int] = mapped_column(ForeignKey("experiments.id", ondelete="CASCADE"), index=True)
    dataset: Mapped[str | None] = mapped_column(ForeignKey("datasets.name"), index=True)
    dataset_hash: Mapped[str]
    seed: Mapped[int]
    total_steps: Mapped[int]

    # What a claim looks at.
    priority: Mapped[int]
    wanted_device: Mapped[str]
    ranks: Mapped[int]
    threads: Mapped[int | None]
    # Estimates, on the CPU and beside GPUs. 0 where none was made.
    cpu_memory_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    gpu_host_memory_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    trials_awaited: Mapped[int] = mapped_column(default=0, server_default="0")
    stack_key: Mapped[str | None]

    # For tuning. `trial` counts within a sweep point, and `round_start` is the first trial of its round.
    point: Mapped[int | None]
    trial: Mapped[int | None]
    round_start: Mapped[int | None]
    tuned: Mapped[dict[str, Any] | None]
    trial_result: Mapped[TrialResult | None] = mapped_column(Serialized(TrialResult))

    # The attempt in hand.
    step: Mapped[int] = mapped_column(default=0)
    resumed_from_step: Mapped[int | None]
    seconds_left: Mapped[float | None]
    stack_size: Mapped[int] = mapped_column(default=1, server_default="1")
    device: Mapped[str | None]
    backend: Mapped[Backend | None] = mapped_column(Text)
    versions: Mapped[dict[str, Any] | None]

    # How it ended. The accuracies repeat `results`, for sorting.
    val_accuracy: Mapped[float | None] = mapped_column(index=True)
    test_accuracy: Mapped[float | None] = mapped_column(index=True)
    health: Mapped[Health | None] = mapped_column(Text)

    kind: Mapped[RunKind] = mapped_column(Text, default="trained", server_default="trained")
    name: Mapped[str | None]
    score: Mapped[float | None]
    # The scores again, negated where higher is better, so that one order puts the best first.
    val_sort_key: Mapped[float | None] = mapped_column(index=True, deferred=True)
    test_sort_key: Mapped[float | None] = mapped_column(index=True, deferred=True)
    metric: Mapped[Metric | None] = mapped_column(Serialized(Metric))
    notes: Mapped[str] = mapped_column(default="", server_default="")
    missing: Mapped[list[str]] = mapped_column(JSON, default=list, server_default="[]")

    # Rises with every change, which is how event streams learn that there is news.
    revision: Mapped[int] = mapped_column(server_default="0", onupdate=text("revision + 1"), deferred=True)
    # Rises when a series gets a point at or before its last one, which a stream has to send anew.
    rewrites: Mapped[int] = mapped_column(default=0, server_default="0")

    # Long values come last: SQLite reads a row from its start.
    results: Mapped[Results | None] = mapped_column(Serialized(Results))
    jackknife: Mapped[Jackknife | None] = mapped_column(Serialized(Jackknife))
    error: Mapped[RunError | None] = mapped_column(Serialized(RunError))
    parameters: Mapped[dict[str, Any]]
    spec: Mapped[dict[str, Any]]
    confusion_matrix: Mapped[ConfusionMatrix | None] = mapped_column(
        Serialized(ConfusionMatrix), deferred=True
    )
    measurements: Mapped[Measurements | None] = mapped_column(Serialized(Measurements), deferred=True)
    # Of a trained run: what its loss and its activations showed. A tracked run reports its own.
    instabilities: Mapped[list[Finding] | None] = mapped_column(Serialized(list[Finding]), deferred=True)
    evaluation: Mapped[Evaluation | None] = mapped_column(Serialized(Evaluation), deferred=True)

    experiment: Mapped[Experiment] = relationship(back_populates="runs")
    interruptions: Mapped[list["Interruption"]] = relationship(
        order_by="Interruption.attempt", cascade="all, delete-orphan", passive_deletes=True
    )
    tracking: Mapped["Tracking | None"] = relationship(cascade="all, delete-orphan", passive_deletes=True)
    source: Mapped[RunSource | None] = relationship(cascade="all, delete-orphan", passive_deletes=True)
    tag_rows: Mapped[list[RunTag]] = relationship(cascade="all, delete-orphan", passive_deletes=True)

    @property
    def tags(self) -> list[str]:
        return sorted(row.tag for row in self.tag_rows)

    @tags.setter
    def tags(self, tags: list[str]) -> None:
        self.tag_rows = [RunTag(tag=tag) for tag in tags]

    def host_memory(self, on_gpu: bool) -> int:
        return self.gpu_host_memory_bytes if on_gpu else self.cpu_memory_bytes

    @property
    def memory_bytes(self) -> int | None:
        return self.host_memory(on_gpu=self.wanted_device == "cuda") or None

    @property
    def duration_seconds(self) -> float | None:
        """Unknown if it was interrupted, and there is no note of when it went on."""
        if self.started_at is None or self.finished_at is None:
            return None
        if any(each.resumed_from_step is not None and each.resumed_at is None for each in self.interruptions):
            return None
        waits = (((each.resumed_at or each.at) - each.at).total_seconds() for each in self.interruptions)
        is_left_waiting = self.interruptions and self.interruptions[-1].attempt == self.attempt
        end = self.interruptions[-1].at if is_left_waiting else self.finished_at
        return (end - self.started_at).total_seconds() - sum(waits)

    @property
    def test_score(self) -> float | None:
        if self.results and self.metric:
            return _if_finite(self.results.scores.test.get(self.metric.name))
        return self.test_accuracy if self.metric == ACCURACY else None

    def rank_by(self, metric: Metric, score: float | None) -> None:
        """`score` is the validation split's. A score that is not a finite number ranks as none."""
        self.metric, self.score = metric, _if_finite(score)
        self.val_sort_key = _if_finite(metric.sort_key(self.score))
        self.test_sort_key = _if_finite(metric.sort_key(self.test_score))

    def keep_results(self, results: Results) -> None:
        assert self.metric is not None
        self.results, self.val_accuracy, self.test_accuracy = (
            results,
            results.val_accuracy,
            results.test_accuracy,
        )
        self.rank_by(self.metric, results.scores.val[self.metric.name])


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


Index("ix_runs_queue", Run.status, Run.priority.desc(), Run.id)
Index("ix_runs_trial", Run.experiment_id, Run.point, Run.trial, unique=True)


class Prediction(Job):
    """A file of new data on its way through one of a run's checkpoints."""

    __tablename__ = "predictions"
    __table_args__ = (*_job_invariants(), Index("ix_predictions_queue", "status", "id"), NEVER_REUSE_IDS)
    noun = "prediction"

    run_id: Mapped[int] = _run_id(primary_key=False)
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


JOB_TABLES: tuple[type[Job], ...] = (Run, Prediction)


class Tracking(Table):
    """What only a tracked run has."""

    __tablename__ = "trackings"

    run_id: Mapped[int] = _run_id(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)
    # By its own word. A run that merely fell silent has failed too, but may be heard from again.
    has_ended: Mapped[bool] = mapped_column(default=False)
    rank_by: Mapped[str | None]
    higher_is_better: Mapped[bool | None]
    series: Mapped[list[str]] = mapped_column(JSON, default=list)
    findings: Mapped[list[Finding]] = mapped_column(Serialized(list[Finding]), default=list)
    diagnosis: Mapped[Diagnosis | None] = mapped_column(Serialized(Diagnosis))


class TrackingKey(Table):
    """It outlives its run, so that a script can tell a deleted run from one that this service never had."""

    __tablename__ = "tracking_keys"

    key: Mapped[str] = mapped_column(primary_key=True)


class Interruption(Table):
    __tablename__ = "interruptions"

    run_id: Mapped[int] = _run_id(primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    cause: Mapped[InterruptionCause] = mapped_column(Text)
    step: Mapped[int]
    resumed_from_step: Mapped[int | None]
    at: Mapped[datetime] = mapped_column(default=now())
    resumed_at: Mapped[datetime | None]


class MetricBlock(Table):
    """Consecutive points of one series, packed as `metrics.POINT`."""

    __tablename__ = "metric_blocks"

    run_id: Mapped[int] = _run_id(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    first_step: Mapped[int] = mapped_column(primary_key=True)
    last_step: Mapped[int]
    points: Mapped[bytes]


class LayerSnapshot(Table):
    """One layer's statistics at one step: float32 vectors by name, in the safetensors format."""

    __tablename__ = "layer_snapshots"

    run_id: Mapped[int] = _run_id(primary_key=True)
    layer: Mapped[str] = mapped_column(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int]
    type: Mapped[str]
    channels: Mapped[int]
    vectors: Mapped[bytes]


class ActivationReading(Table):
    __tablename__ = "activation_readings"

    run_id: Mapped[int] = _run_id(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    record: Mapped[ActivationsRecorded] = mapped_column(Serialized(ActivationsRecorded))


class LogLine(Table):
    __tablename__ = "log_lines"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(Id, primary_key=True)
    run_id: Mapped[int] = _run_id(primary_key=False)
    at: Mapped[datetime] = mapped_column(default=now())
    message: Mapped[str]


class Checkpoint(Table):
    __tablename__ = "checkpoints"

    run_id: Mapped[int] = _run_id(primary_key=True)
    ref: Mapped[CheckpointRef] = mapped_column(Text, primary_key=True)
    step: Mapped[int]
    scores: Mapped[Scores] = mapped_column(Serialized(Scores))
    folder: Mapped[str]
    files: Mapped[list[StoredFile]]


class ResumeState(Table):
    __tablename__ = "resume_states"

    run_id: Mapped[int] = _run_id(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    folder: Mapped[str]
    files: Mapped[list[StoredFile]]


class Worker(Table):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    cores: Mapped[int]
    gpus: Mapped[int]
    memory_bytes: Mapped[int] = mapped_column(server_default="0")
    devices: Mapped[list[DeviceReport]] = mapped_column(Serialized(list[DeviceReport]))
    started_at: Mapped[datetime] = mapped_column(default=now())
    expires_at: Mapped[datetime]


class Login(Table):
    __tablename__ = "logins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    expires_at: Mapped[datetime]


class Discard(Table):
    """A folder in storage that is to be removed, once nothing can be writing to it any more."""

    __tablename__ = "discards"

    folder: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[datetime]
