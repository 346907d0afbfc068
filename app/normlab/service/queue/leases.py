"""A worker's hold on a run. Every write of an attempt goes through its lease."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from normlab.records import StopRequest
from normlab.service.queue.transitions import fall_silent, interrupt
from normlab.service.store.columns import now
from normlab.service.store.tables import Run


class LeaseLost(Exception):
    """The run was deleted, or has gone on without this attempt."""


@dataclass(frozen=True)
class Lease:
    run_id: int
    attempt: int
    seconds: float

    def hold(self, session: Session) -> Run:
        """Lock the run for this transaction and renew the lease."""
        run = session.scalar(select(Run).where(*self._still_ours()).with_for_update())
        if run is None:
            raise LeaseLost
        run.lease_expires_at = now(self.seconds)
        return run

    def stop_request(self, session: Session) -> StopRequest | None:
        row = session.execute(select(Run.stop_request).where(*self._still_ours())).first()
        if row is None:
            raise LeaseLost
        return row[0]

    def _still_ours(self) -> tuple[ColumnElement[bool], ...]:
        return Run.id == self.run_id, Run.attempt == self.attempt, Run.status == "running"


def is_expired() -> ColumnElement[bool]:
    return Run.lease_expires_at < now()


def revoke(session: Session, which: ColumnElement[bool]) -> list[Run]:
    """Take running runs away from workers that are gone. A tracked run has no other to go to, and fails."""
    query = select(Run).where(Run.status == "running", which).with_for_update(skip_locked=True)
    runs = list(session.scalars(query))
    for run in runs:
        if run.kind == "tracked":
            fall_silent(session, run)
        else:
            interrupt(session, run, "worker_lost", f"Worker {run.worker} stopped answering.")
    return runs
