"""Whose run is next: that of whoever is using least, and among equals of whoever has waited longest.

A claim looks only at each person's first run, so its cost does not grow with the length of the queue.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Select, func, select, update
from sqlalchemy.orm import Session, aliased

from normlab.service.store.tables import Run, User

IS_READY = Run.trials_awaited == 0
"""A run is queued from the start, but is for no worker to take until its values are tuned."""
OWN_ORDER = (Run.admin_priority.desc(), Run.priority.desc(), Run.id)

_IS_TRAINING = (Run.status == "running") & (Run.kind != "tracked")


@dataclass(frozen=True, order=True)
class Turn:
    """Somebody who has a run waiting. The least goes first."""

    is_at_limit: bool
    minus_priority: int
    usage: float
    last_turn: int
    run_id: int
    owner: str


def first_in_line(owner: Any, accepts: ColumnElement[bool], column: Any) -> Select[Any]:
    waiting = select(column).select_from(Run).where(Run.status == "queued", Run.owner == owner, accepts)
    return waiting.order_by(*OWN_ORDER).limit(1)


def usage_of(session: Session, accepts: ColumnElement[bool], takes: ColumnElement[Any]) -> dict[str, float]:
    """The cores or GPUs that each person holds. The runs of a stack share theirs."""
    held = select(Run.owner, func.sum(takes * Run.nodes * 1.0 / Run.stack_size)).where(_IS_TRAINING, accepts)
    return {owner: round(float(used), 3) for owner, used in session.execute(held.group_by(Run.owner))}


def line(session: Session, accepts: ColumnElement[bool], takes: ColumnElement[Any]) -> list[Turn]:
    """Those who are at their limit come last."""
    heads = (
        first_in_line(User.name, accepts, column).correlate(User).scalar_subquery()
        for column in (Run.id, Run.admin_priority)
    )
    waiting = [
        row for row in session.execute(select(User.name, User.last_turn, *heads)) if row[2] is not None
    ]
    if not waiting:
        return []
    usage, full = usage_of(session, accepts, takes), at_their_limit(session)
    return sorted(
        Turn(name in full, -priority, usage.get(name, 0), last_turn, run_id, name)
        for name, last_turn, run_id, priority in waiting
    )


def at_their_limit(session: Session) -> dict[str, int]:
    running = select(func.count()).where(_IS_TRAINING, Run.owner == User.name).scalar_subquery()
    limited = select(User.name, User.max_running_jobs).where(User.max_running_jobs.is_not(None))
    return {
        name: most or 0 for name, most in session.execute(limited.where(running >= User.max_running_jobs))
    }


def room_of(session: Session, owner: str) -> int | None:
    """How many more runs their limit allows. It locks their row, so that two claims cannot both fill it."""
    limit = session.scalar(
        select(User.max_running_jobs).filter_by(name=owner).with_for_update(key_share=True)
    )
    if limit is None:
        return None
    return max(
        limit - session.execute(select(func.count()).where(_IS_TRAINING, Run.owner == owner)).scalar_one(), 0
    )


def note_turn(session: Session, owner: str) -> None:
    latest = select(func.max(aliased(User).last_turn)).scalar_subquery()
    change = update(User).filter_by(name=owner).values(last_turn=latest + 1)
    session.execute(change, execution_options={"synchronize_session": False})


def places(session: Session, runs: Sequence[Run]) -> dict[int, int]:
    """Of those that wait for a device, from 1, if people take turns from here on. Devices may differ."""
    if not (ready := {run.id: run for run in runs if run.status == "queued" and not run.trials_awaited}):
        return {}
    group = (Run.owner, Run.admin_priority)
    waiting = (Run.status == "queued", IS_READY)
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for owner, priority, count in session.execute(
        select(*group, func.count()).where(*waiting).group_by(*group)
    ):
        counts[priority][owner] = count
    order = {turn.owner: index for index, turn in enumerate(line(session, IS_READY, Run.ranks.expression))}
    numbered = select(Run.id, func.row_number().over(partition_by=group, order_by=OWN_ORDER).label("number"))
    own = numbered.where(*waiting, Run.owner.in_({run.owner for run in ready.values()})).subquery()

    def place(run: Run, number: int) -> int:
        return sum(
            count if priority > run.admin_priority else min(count, number - (order[owner] > order[run.owner]))
            for priority, owners in counts.items()
            for owner, count in owners.items()
            if priority >= run.admin_priority
        )

    return {
        key: place(ready[key], number)
        for key, number in session.execute(select(own).where(own.c.id.in_(ready)))
    }
