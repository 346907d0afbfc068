"""Which runs a worker takes along with one that it has claimed, as one stack, and when it hands them back."""

import math
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from normlab.service.queue import fairness
from normlab.service.queue.claims import JobQueue, lease
from normlab.service.queue.leases import idle_workers
from normlab.service.store.tables import Job, Run
from normlab.service.store.workers import list_workers
from normlab.spec.memory import PROCESS_BYTES

LARGEST_STACK = 32
# With less than this to go, stopping and starting again costs about what another core would save.
WORTH_SHARING_SECONDS = 15
# How long a stack trains before it makes room for a colleague's new run, and for one that has had a turn.
SHORT_TURN_SECONDS, LONG_TURN_SECONDS = 10, 300


def claim_companions(
    session: Session, queue: JobQueue[Job], first: Run, on_gpu: bool, free_memory: int, lease_seconds: float
) -> list[Run]:
    """In the transaction that claimed `first`. A run that crashed trains alone, in case it was the cause."""
    if first.stack_key is None or first.crashes_in_a_row:
        return []
    assert first.worker is not None
    fitting = 1 + max(free_memory - first.host_memory(on_gpu), 0) // added_memory(first)
    room = fairness.room_of(session, first.owner)
    size = min(
        _fair_share(session, queue, on_gpu),
        fitting,
        LARGEST_STACK,
        LARGEST_STACK if room is None else room + 1,
    )
    alike = (
        select(Run.id)
        .filter_by(experiment_id=first.experiment_id, stack_key=first.stack_key, priority=first.priority)
        .filter_by(owner=first.owner, admin_priority=first.admin_priority)
        .where(Run.status == "queued", Run.crashes_in_a_row == 0, queue.accepts)
        .order_by(Run.id)
        .limit(size - 1)
        .with_for_update(skip_locked=True)
    )
    ids = session.scalars(alike).all()
    companions = [
        run
        for run in lease(session, queue, Run.id.in_(ids), first.worker, lease_seconds)
        if isinstance(run, Run)
    ]
    for run in (first, *companions):
        run.stack_size = 1 + len(companions)
    return sorted(companions, key=lambda run: run.id)


def is_hoarding(
    session: Session,
    queue: JobQueue[Job],
    stack: Sequence[Run],
    on_gpu: bool,
    spare_memory: int,
    seconds: float = 0,
) -> bool:
    """Whether some of the stack could train on a core or GPU that idles, or it keeps a colleague waiting.

    `spare_memory` is what the stack's own worker has for another run: 0 if it has no place for one.
    `seconds` is how long the stack has trained.
    """
    first = stack[0]
    lasting = select(func.count()).where(
        Run.id.in_([run.id for run in stack]),
        Run.worker == first.worker,
        Run.seconds_left > WORTH_SHARING_SECONDS,
    )
    if session.execute(lasting).scalar_one() < 2:
        return False
    if turns := queue.turns(session):
        usage = fairness.usage_of(session, queue.accepts, queue.takes).get(first.owner, 0)
        is_owed = 2 * turns[0].usage < usage and -turns[0].minus_priority >= first.admin_priority
        has_had_a_turn = session.scalar(select(Run.attempt).filter_by(id=turns[0].run_id))
        return is_owed and seconds >= (LONG_TURN_SECONDS if has_had_a_turn else SHORT_TURN_SECONDS)
    elsewhere = [worker.memory_bytes for worker in idle_workers(session) if bool(worker.gpus) == on_gpu]
    return first.host_memory(on_gpu) <= max([spare_memory, *elsewhere])


def added_memory(run: Run) -> int:
    """What it takes in a process that is there already."""
    return max(run.cpu_memory_bytes - PROCESS_BYTES, 1)


def _fair_share(session: Session, queue: JobQueue[Job], on_gpu: bool) -> int:
    """So many that every idle core or GPU gets some, and no more than an even part of all the work."""
    places = max(sum(worker.gpus if on_gpu else worker.cores for worker in list_workers(session)), 1)
    # Counting further would change nothing.
    enough = select(Run.id).where(Run.status == "queued", queue.accepts).limit(LARGEST_STACK * (places + 1))
    waiting = session.execute(select(func.count()).select_from(enough.subquery())).scalar_one()
    sizes = session.scalars(
        select(Run.stack_size).where(Run.status == "running", Run.kind != "tracked")
    ).all()
    idle = max(places - round(sum(1 / size for size in sizes)), 0)
    # The first run is running by now, and holds a place.
    return math.ceil(min((waiting + 1) / (idle + 1), (waiting + len(sizes)) / places))
