"""The live workers, and the rows and folders that await removal."""

from datetime import datetime

from sqlalchemy import Text
from sqlalchemy.orm import Mapped, mapped_column

from normlab.records import (
    DeviceReport,
)
from normlab.schema.scripts import ScriptsFrom
from normlab.schema.team import TrashKind
from normlab.service.store.columns import Id, Serialized, now
from normlab.service.store.tables.base import NEVER_REUSE_IDS, Owned, Table


class Worker(Table):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    cores: Mapped[int]
    gpus: Mapped[int]
    memory_bytes: Mapped[int] = mapped_column(server_default="0")
    scripts_from: Mapped[ScriptsFrom] = mapped_column(Text, server_default="nobody")
    node_group: Mapped[str | None]  # Only workers with the same one are joined. None if it joins none.
    devices: Mapped[list[DeviceReport]] = mapped_column(Serialized(list[DeviceReport]))
    started_at: Mapped[datetime] = mapped_column(default=now())
    expires_at: Mapped[datetime]


class TrashEntry(Owned):
    """One deletion. The rows that it took have its id as their `trash_id`."""

    __tablename__ = "trash"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(Id, primary_key=True)
    kind: Mapped[TrashKind] = mapped_column(Text)
    key: Mapped[str]
    detail: Mapped[str]
    deleted_by: Mapped[str]
    deleted_at: Mapped[datetime] = mapped_column(default=now())


class Discard(Table):
    """A folder in storage that is to be removed, once nothing can be writing to it any more."""

    __tablename__ = "discards"

    folder: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[datetime]
