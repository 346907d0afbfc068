"""Which worker takes which run."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, and_, case, func, or_, select, update
from sqlalchemy.orm import Session

from normlab.service.store.columns import now
from normlab.service.store.tables import Run

# Below this many multiply-adds in a step, a second thread gains less than a second run beside it.
SMALL_STEP = 20_000_000


def threads_for(requested: int | None, multiply_adds_per_step: int) -> int | None:
    """A run's threads as far as its spec settles them. None leaves them to the cores of its first worker."""
    return requested or (1 if multiply_adds_per_step < SMALL_STEP else None)


@dataclass(frozen=True)
class Lane:
    """The runs that a worker would put on one kind of device, and how much of that device each takes."""

    accepts: ColumnElement[bool]
    threads: ColumnElement[Any]
    takes: ColumnElement[Any]


def gpu_lane(cores: int, gpus: int) -> Lane:
    accepts = and_(Run.wanted_device != "cpu", Run.ranks <= gpus)
    return Lane(accepts, func.coalesce(Run.threads, max(cores // max(gpus, 1), 1)), Run.ranks.expression)


def cpu_lane(cores: int, gpus: int) -> Lane:
    accepts = or_(Run.wanted_device == "cpu", and_(Run.wanted_device == "auto", Run.ranks > gpus))
    threads = func.coalesce(Run.threads, case((Run.ranks < cores, cores // Run.ranks), else_=1))
    return Lane(accepts, threads, case((threads * Run.ranks < cores, threads * Run.ranks), else_=cores))


def can_take(gpus: int) -> ColumnElement[bool]:
    return or_(Run.wanted_device != "cuda", Run.ranks <= gpus)


def next_fits(session: Session, lane: Lane, free: int) -> bool:
    """Whether a claim would succeed. It only reads, so a busy worker can ask often."""
    head = (
        select(lane.takes).where(Run.status == "queued", lane.accepts).order_by(Run.priority.desc(), Run.id)
    )
    takes = session.scalar(head.limit(1))
    return takes is not None and takes <= free


def claim(session: Session, lane: Lane, free: int, worker: str, lease_seconds: float) -> Run | None:
    """Lease the lane's first run if it fits. Smaller ones do not overtake it, or it could wait for ever."""
    head = (
        select(Run.id)
        .where(Run.status == "queued", lane.accepts)
        .order_by(Run.priority.desc(), Run.id)
        .limit(1)
        .with_for_update(skip_locked=True)
        .correlate(None)
        .scalar_subquery()
    )
    # On PostgreSQL it takes both SKIP LOCKED and the second look at the status to rule out a double claim.
    return session.scalar(
        update(Run)
        .where(Run.id == head, Run.status == "queued", lane.takes <= free)
        .values(
            status="running",
            attempt=Run.attempt + 1,
            worker=worker,
            lease_expires_at=now(lease_seconds),
            threads=lane.threads,
            started_at=func.coalesce(Run.started_at, now()),
        )
        .returning(Run),
        execution_options={"synchronize_session": False},
    )
