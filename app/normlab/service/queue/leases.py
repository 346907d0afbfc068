"""A worker's hold on a job. Every write of an attempt goes through its lease."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from sqlalchemy import ColumnElement, Select, exists, false, or_, select, tuple_, union, update
from sqlalchemy.orm import Session

from normlab.records import StopRequest
from normlab.service.queue import prediction_transitions, transitions
from normlab.service.queue.claims import J
from normlab.service.store.columns import now
from normlab.service.store.tables import JOB_TABLES, Export, Job, Prediction, Run, Seat, Worker
from normlab.service.store.workers import list_workers, withdraw

Condition = Callable[[type[Job]], ColumnElement[bool]]
"""One that applies to the table of any kind of job."""


class LeaseLost(Exception):
    """The job was deleted, or has gone on without this attempt."""


@dataclass(frozen=True)
class Lease(Generic[J]):
    job: J
    """As it was when it was claimed."""
    seconds: float

    def hold(self, session: Session) -> J:
        """Lock the job for this transaction and renew the lease."""
        job = self.lock(session)
        job.lease_expires_at = now(self.seconds)
        return job

    def lock(self, session: Session) -> J:
        if (job := session.scalar(self._locked_job)) is None:
            raise LeaseLost
        return job

    def stop_request(self, session: Session) -> StopRequest | None:
        row = session.connection().execute(self._stop_request).first()
        if row is None:
            raise LeaseLost
        return row[0]

    @cached_property
    def _locked_job(self) -> Select[J]:
        return select(type(self.job)).where(*self._still_ours()).with_for_update()

    @cached_property
    def _stop_request(self) -> Select[StopRequest | None]:
        return select(type(self.job).stop_request).where(*self._still_ours())

    def _still_ours(self) -> tuple[ColumnElement[bool], ...]:
        table = type(self.job)
        return table.id == self.job.id, table.attempt == self.job.attempt, table.status == "running"


def is_expired(table: type[Job]) -> ColumnElement[bool]:
    """A run of several workers is lost with any one of them."""
    return or_(table.lease_expires_at < now(), _has_lapsed_seat() if table is Run else false())


def _has_lapsed_seat() -> ColumnElement[bool]:
    return tuple_(Run.id, Run.attempt).in_(
        select(Seat.run_id, Seat.attempt).where(Seat.lease_expires_at < now())
    )


def forget_worker(session: Session, name: str) -> list[Job]:
    """One that is known to be dead, so that its jobs need not wait for their leases to expire."""
    withdraw(session, name)
    session.execute(
        update(Seat)
        .filter_by(worker=name)
        .where(Seat.lease_expires_at >= now())
        .values(lease_expires_at=now(-1))
    )
    return revoke(
        session, lambda table: or_(table.worker == name, _has_lapsed_seat() if table is Run else false())
    )


def any_held(session: Session, which: Condition) -> bool:
    held = (exists().where(table.status == "running", which(table)) for table in JOB_TABLES)
    return bool(session.scalar(select(or_(*held))))


def idle_workers(session: Session) -> list[Worker]:
    """Those that are alive, and hold no job."""
    names = (select(table.worker).where(table.status == "running") for table in JOB_TABLES)
    busy = set(session.scalars(union(*names, select(Seat.worker).where(Seat.lease_expires_at >= now()))))
    return [worker for worker in list_workers(session) if worker.name not in busy]


def revoke(session: Session, which: Condition) -> list[Job]:
    """Take running jobs away from workers that are gone. A tracked run has no other to go to, and fails."""
    jobs = [
        job
        for table in JOB_TABLES
        for job in session.scalars(
            select(table).where(table.status == "running", which(table)).with_for_update(skip_locked=True)
        )
    ]
    for job in jobs:
        lapsed = (
            select(Seat.worker)
            .filter_by(run_id=job.id, attempt=job.attempt)
            .where(Seat.lease_expires_at < now())
        )
        silent = session.scalar(lapsed.limit(1)) if isinstance(job, Run) and job.nodes > 1 else None
        explanation = f"Worker {silent or job.worker} stopped answering."
        match job:
            case Run(kind="tracked"):
                transitions.fall_silent(session, job)
            case Run():
                transitions.interrupt(session, job, "worker_lost", explanation)
            case Prediction() | Export():
                prediction_transitions.interrupt(job, "worker_lost", explanation)
    return jobs
