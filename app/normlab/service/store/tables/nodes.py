"""The workers of a run that spans several."""

from datetime import datetime

from sqlalchemy import Text
from sqlalchemy.orm import Mapped, mapped_column

from normlab.records import ErrorCode
from normlab.service.store.tables.base import Table, run_key


class Seat(Table):
    """One worker's place in one attempt."""

    __tablename__ = "seats"

    run_id: Mapped[int] = run_key(primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    worker: Mapped[str] = mapped_column(primary_key=True)
    rank: Mapped[int | None]  # None until the run starts.
    lease_expires_at: Mapped[datetime | None] = mapped_column(index=True)  # None once its part has ended.
    on_gpu: Mapped[bool]

    address: Mapped[str]
    store_port: Mapped[int]
    probe_port: Mapped[int]

    # What it tells the others. Trouble without a code is a crash, after which the run goes on.
    is_ready: Mapped[bool] = mapped_column(default=False)
    is_leaving: Mapped[bool] = mapped_column(default=False)
    trouble: Mapped[str | None]
    error_code: Mapped[ErrorCode | None] = mapped_column(Text)
    waiting_share: Mapped[float | None]
