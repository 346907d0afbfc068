"""Which worker takes which job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Select,
    and_,
    case,
    exists,
    func,
    literal,
    or_,
    select,
    true,
    update,
)
from sqlalchemy.orm import Session, aliased

from normlab.schema.scripts import ScriptsFrom
from normlab.service.queue import fairness
from normlab.service.queue.fairness import IS_READY
from normlab.service.store.columns import now
from normlab.service.store.tables import Export, Job, Prediction, Run, User

J = TypeVar("J", bound=Job, covariant=True)

# Below this many multiply-adds in a step, a second thread gains less than a second run beside it.
SMALL_STEP = 20_000_000
# Someone is waiting at a keyboard for a prediction from a file of this size.
SMALL_INPUT_BYTES = 1_000_000
# About what it takes to start a process. A small prediction waits this long for the one that is warm.
SMALL_INPUT_PATIENCE_SECONDS = 3
ROLES_OF_SCRIPTS = {"nobody": [], "admins": ["admin"], "members": ["admin", "member"]}


def threads_for(requested: int | None, multiply_adds_per_step: int) -> int | None:
    """A run's threads as far as its spec settles them. None leaves them to the cores of its first worker."""
    return requested or (1 if multiply_adds_per_step < SMALL_STEP else None)


@dataclass(frozen=True, eq=False)
class JobQueue(Generic[J]):
    """The jobs of one kind that a worker would give one of its resources, such as its cores."""

    table: type[J]
    accepts: ColumnElement[bool]
    takes: ColumnElement[Any]
    """How much of the resource a job holds."""
    settles: Mapping[str, ColumnElement[Any]] = field(default_factory=dict)
    """The further columns that a claim sets."""
    memory: ColumnElement[Any] = field(default_factory=lambda: literal(0, BigInteger))
    """The bytes that have to be free before a job starts."""

    def fits(self, free: int, free_memory: int) -> ColumnElement[bool]:
        return and_(self.takes <= free, self.memory <= max(free_memory, 0))

    def turns(self, session: Session) -> list[fairness.Turn]:
        return [turn for turn in fairness.line(session, self.accepts, self.takes) if not turn.is_at_limit]

    def head(self, owner: str | None, column: Any) -> Select[Any]:
        """One person's first run or, of the other kinds of job, the oldest."""
        if owner is not None:
            return fairness.first_in_line(owner, self.accepts, column)
        waiting = select(column).select_from(self.table).where(self.table.status == "queued", self.accepts)
        return waiting.order_by(self.table.id).limit(1)


def gpu_runs(cores: int, gpus: int, memory_bytes: int, scripts_from: ScriptsFrom = "nobody") -> JobQueue[Run]:
    memory = Run.gpu_host_memory_bytes.expression
    threads = func.coalesce(Run.threads, max(cores // max(gpus, 1), 1))
    accepts, takes = _suits_gpus(gpus, memory_bytes) & _is_allowed(scripts_from), Run.ranks.expression
    return JobQueue(Run, accepts, takes, _settled(threads), memory)


def cpu_runs(cores: int, gpus: int, memory_bytes: int, scripts_from: ScriptsFrom = "nobody") -> JobQueue[Run]:
    memory = Run.cpu_memory_bytes.expression
    threads = func.coalesce(Run.threads, case((Run.ranks < cores, cores // Run.ranks), else_=1))
    takes = case((threads * Run.ranks < cores, threads * Run.ranks), else_=cores)
    accepts = and_(_suits_cores(memory_bytes), ~_suits_gpus(gpus, memory_bytes), _is_allowed(scripts_from))
    return JobQueue(Run, accepts, takes, _settled(threads), memory)


def _settled(threads: ColumnElement[Any]) -> dict[str, ColumnElement[Any]]:
    return {"threads": threads, "stack_size": literal(1)}


def _is_allowed(scripts_from: ScriptsFrom) -> ColumnElement[bool]:
    """A script goes by its owner's role now, which may not be the one with which they submitted it."""
    user = aliased(User)
    owners = select(user.name).where(user.role.in_(ROLES_OF_SCRIPTS[scripts_from]))
    # `queue.nodes` hands out the runs of several workers. Once running, they count towards a person's share.
    return or_(Run.kind != "script", Run.owner.in_(owners)) & or_(Run.nodes == 1, Run.status == "running")


def _suits_gpus(gpus: int, memory_bytes: int) -> ColumnElement[bool]:
    return and_(
        IS_READY, Run.wanted_device != "cpu", Run.ranks <= gpus, Run.gpu_host_memory_bytes <= memory_bytes
    )


def _suits_cores(memory_bytes: int) -> ColumnElement[bool]:
    return and_(IS_READY, Run.wanted_device != "cuda", Run.cpu_memory_bytes <= memory_bytes)


_IS_SMALL = Prediction.input_bytes <= SMALL_INPUT_BYTES
_IS_OVERDUE = Prediction.created_at < now(-SMALL_INPUT_PATIENCE_SECONDS)
SMALL_PREDICTIONS = JobQueue(Prediction, _IS_SMALL, takes=literal(1))
OTHER_PREDICTIONS = JobQueue(Prediction, or_(~_IS_SMALL, _IS_OVERDUE), takes=literal(1))
EXPORTS = JobQueue(Export, true(), takes=literal(1))


def any_waits(session: Session, gpus: int, memory_bytes: int, scripts_from: ScriptsFrom = "nobody") -> bool:
    """Whether a job waits that a worker with so many GPUs and so much memory could take."""
    could_take = {
        Run: or_(_suits_cores(memory_bytes), _suits_gpus(gpus, memory_bytes)) & _is_allowed(scripts_from),
        Prediction: true(),
        Export: true(),
    }
    waiting = (exists().where(table.status == "queued", fits) for table, fits in could_take.items())
    return bool(session.scalar(select(or_(*waiting))))


def next_fits(session: Session, queue: JobQueue[Job], free: int, free_memory: int) -> bool:
    """Whether a claim would succeed. It only reads, so a busy worker can ask often."""
    fits = queue.fits(free, free_memory)
    if queue.table is not Run:
        return bool(session.scalar(queue.head(None, fits)))
    return any(session.scalar(queue.head(turn.owner, fits)) for turn in queue.turns(session)[:1])


def claim(
    session: Session, queue: JobQueue[J], free: int, free_memory: int, worker: str, lease_seconds: float
) -> J | None:
    """Lease the queue's first job if it fits. Smaller ones do not overtake it, or it could wait for ever."""
    table, owner = queue.table, None
    if table is Run:
        owner = next((turn.owner for turn in queue.turns(session)), None)
        if owner is None or fairness.room_of(session, owner) == 0:  # Another worker may just have filled it.
            return None
    head = queue.head(owner, table.id).with_for_update(skip_locked=True).correlate(None).scalar_subquery()
    jobs = lease(session, queue, and_(table.id == head, queue.fits(free, free_memory)), worker, lease_seconds)
    if jobs and owner is not None:
        fairness.note_turn(session, owner)
    return jobs[0] if jobs else None


def lease(
    session: Session, queue: JobQueue[J], which: ColumnElement[bool], worker: str, lease_seconds: float
) -> Sequence[J]:
    table = queue.table
    # On PostgreSQL it takes both SKIP LOCKED and the second look at the status to rule out a double claim.
    return session.scalars(
        update(table)
        .where(which, table.status == "queued")
        .values(
            status="running",
            attempt=table.attempt + 1,
            worker=worker,
            lease_expires_at=now(lease_seconds),
            started_at=func.coalesce(table.started_at, now()),
            **queue.settles,
        )
        .returning(table),
        execution_options={"synchronize_session": False},
    ).all()
