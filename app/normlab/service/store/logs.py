"""A run's log."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.service.store.tables import LogLine


def write(session: Session, run_id: int, message: str) -> None:
    session.add(LogLine(run_id=run_id, message=message))


def read(session: Session, run_id: int, after_id: int = 0) -> Sequence[LogLine]:
    query = select(LogLine).where(LogLine.run_id == run_id, LogLine.id > after_id)
    return session.scalars(query.order_by(LogLine.id)).all()
