"""What the tables share."""

from datetime import datetime
from typing import Any, ClassVar, get_args

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    MetaData,
    Text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from normlab.records import (
    Status,
    StopRequest,
    StoredFile,
)
from normlab.schema.tags import ADMIN
from normlab.service.store.columns import Id, Instant, Prose, Serialized, now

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


def run_key(*, primary_key: bool) -> Mapped[int]:
    key = ForeignKey("runs.id", ondelete="CASCADE")
    return mapped_column(key, primary_key=primary_key, index=not primary_key)


class Owned(Table):
    __abstract__ = True

    # No foreign key: adding one would make SQLite copy the table, and `users` never loses a row.
    owner: Mapped[str] = mapped_column(default=ADMIN, server_default=ADMIN)


class Trashable:
    """A row in the trash is left out of every query, but for those made under `including_trash`."""

    trash_id: Mapped[int | None] = mapped_column(BigInteger)


class Job(Owned):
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


def job_invariants() -> tuple[CheckConstraint, ...]:
    return (
        CheckConstraint(f"status IN {get_args(Status)}", name="status"),
        CheckConstraint("(status = 'running') = (lease_expires_at IS NOT NULL)", name="leased_while_running"),
        CheckConstraint("status = 'running' OR stop_request IS NULL", name="stopped_while_running"),
        CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="failed_with_cause"),
    )
