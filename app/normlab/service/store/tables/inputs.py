"""What runs start from: datasets, pretrained models and copies of checkpoints."""

from datetime import datetime
from typing import Any

from sqlalchemy import (
    ForeignKey,
    ForeignKeyConstraint,
    Text,
    false,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from normlab.records import (
    CheckpointRef,
)
from normlab.service.store.columns import Serialized, now
from normlab.service.store.tables.base import Owned, Table, Trashable, run_key
from normlab.spec.architecture import Architecture


class Dataset(Owned, Trashable):
    __tablename__ = "datasets"

    name: Mapped[str] = mapped_column(primary_key=True)
    content_hash: Mapped[str]
    size: Mapped[int] = mapped_column(default=0, server_default="0")  # 0 if an earlier release stored it.
    manifest: Mapped[dict[str, Any]]
    options: Mapped[dict[str, Any]]
    folder: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=now())
    damaged: Mapped[bool] = mapped_column(default=False, server_default=false())


class Model(Owned, Trashable):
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

    run_id: Mapped[int] = run_key(primary_key=True)
    model: Mapped[str | None] = mapped_column(ForeignKey("models.name"), index=True)
    model_hash: Mapped[str | None]
    start_run_id: Mapped[int | None] = mapped_column(index=True)
    start_ref: Mapped[CheckpointRef | None] = mapped_column(Text)

    starting_point: Mapped[StartingPoint | None] = relationship(viewonly=True)
