"""Experiments and their runs."""

import math
from datetime import datetime
from typing import Any

from sqlalchemy import (
    JSON,
    ForeignKey,
    Index,
    Text,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship, validates

from normlab.comparison.tuning.trials import TrialResult
from normlab.diagnosis import Diagnosis, Finding, Health, Measurements
from normlab.records import (
    Backend,
    ConfusionMatrix,
    Evaluation,
    InterruptionCause,
    Jackknife,
    Results,
    RunError,
    RunKind,
)
from normlab.schema.events import Provenance
from normlab.scores.metrics import ACCURACY, Metric
from normlab.service.store.columns import Id, Serialized, SortedProse, now
from normlab.service.store.tables.base import (
    NEVER_REUSE_IDS,
    Job,
    Owned,
    Table,
    Trashable,
    job_invariants,
    run_key,
)
from normlab.service.store.tables.inputs import RunSource
from normlab.service.store.tables.scripts import Script
from normlab.text import caseless


class ExperimentTag(Table):
    __tablename__ = "experiment_tags"

    experiment_id: Mapped[int] = mapped_column(
        ForeignKey("experiments.id", ondelete="CASCADE"), primary_key=True
    )
    tag: Mapped[str] = mapped_column(primary_key=True, index=True)


class RunTag(Table):
    __tablename__ = "run_tags"

    run_id: Mapped[int] = run_key(primary_key=True)
    tag: Mapped[str] = mapped_column(primary_key=True, index=True)


_IS_TRACKED = text("kind = 'tracked' AND trash_id IS NULL")


class Experiment(Owned, Trashable):
    __tablename__ = "experiments"
    __table_args__ = (
        Index(
            "ix_experiments_tracked_name",
            "name",
            "owner",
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

    # The runs that were deleted from it, for its summary to say so.
    deleted_runs: Mapped[list[int]] = mapped_column(JSON, default=list, server_default="[]")

    # As submitted, if it sweeps or tunes. The defaults in `spec` would not follow a varied field.
    document: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)

    runs: Mapped[list["Run"]] = relationship(
        primaryjoin="and_(Run.experiment_id == Experiment.id, Run.trial.is_(None), Run.trash_id.is_(None))",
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


class Run(Job, Trashable):
    __tablename__ = "runs"
    __table_args__ = (*job_invariants(), NEVER_REUSE_IDS)
    noun = "run"

    experiment_id: Mapped[int] = mapped_column(ForeignKey("experiments.id", ondelete="CASCADE"), index=True)
    dataset: Mapped[str | None] = mapped_column(ForeignKey("datasets.name"), index=True)
    dataset_hash: Mapped[str]
    seed: Mapped[int]
    total_steps: Mapped[int]

    # What a claim looks at.
    priority: Mapped[int]
    # The priority that an administrator gave it, which counts across people.
    admin_priority: Mapped[int] = mapped_column(default=0, server_default="0")
    wanted_device: Mapped[str]
    nodes: Mapped[int] = mapped_column(default=1, server_default="1")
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
    provenance: Mapped[Provenance | None] = mapped_column(Serialized(Provenance))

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
    script: Mapped[Script | None] = relationship(cascade="all, delete-orphan", passive_deletes=True)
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


Index("ix_runs_queue", Run.status, Run.owner, Run.admin_priority.desc(), Run.priority.desc(), Run.id)
Index("ix_runs_spanning", Run.status, sqlite_where=text("nodes > 1"), postgresql_where=text("nodes > 1"))
Index("ix_runs_trial", Run.experiment_id, Run.point, Run.trial, unique=True)


class Tracking(Table):
    """What a run has that reports from its user's own loop: a tracked one, or a script's."""

    __tablename__ = "trackings"

    run_id: Mapped[int] = run_key(primary_key=True)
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

    run_id: Mapped[int] = run_key(primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    cause: Mapped[InterruptionCause] = mapped_column(Text)
    step: Mapped[int]
    resumed_from_step: Mapped[int | None]
    at: Mapped[datetime] = mapped_column(default=now())
    resumed_at: Mapped[datetime | None]
