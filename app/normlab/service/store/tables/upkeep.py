"""The live workers, and the folders that await removal."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from normlab.records import (
    DeviceReport,
)
from normlab.service.store.columns import Serialized, now
from normlab.service.store.tables.base import Table


class Worker(Table):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    cores: Mapped[int]
    gpus: Mapped[int]
    memory_bytes: Mapped[int] = mapped_column(server_default="0")
    devices: Mapped[list[DeviceReport]] = mapped_column(Serialized(list[DeviceReport]))
    started_at: Mapped[datetime] = mapped_column(default=now())
    expires_at: Mapped[datetime]


class Discard(Table):
    """A folder in storage that is to be removed, once nothing can be writing to it any more."""

    __tablename__ = "discards"

    folder: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[datetime]
