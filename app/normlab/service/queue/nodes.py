"""Runs that span several workers.

Such a run stays queued while its workers gather. Each takes a seat, which holds the cores or GPUs that the
run will need, and the run is claimed once every seat is taken. A worker that could take a seat claims nothing
else meanwhile, so small runs cannot starve it. Where two runs gather, the older one gets the workers that
both want, so they cannot deadlock.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, exists, func, select, text
from sqlalchemy.orm import Session

from normlab.service.queue import claims, fairness
from normlab.service.queue.fairness import IS_READY, OWN_ORDER
from normlab.service.store.columns import now
from normlab.service.store.tables import Run, Seat, User, Worker
from normlab.service.store.workers import list_workers
from normlab.text import counted, show_bytes

# A waiting seat is renewed several times a second. A short lease keeps a dead worker out of the run.
WAITING_SECONDS = 3

_IS_WAITING = (Run.status == "queued") & IS_READY & text("runs.nodes > 1")  # As its index is written.
_IS_TAKEN = (Seat.run_id == Run.id) & (Seat.attempt == Run.attempt + 1) & (Seat.lease_expires_at >= now())


@dataclass(frozen=True)
class Team:
    """The workers that could be joined for a run. Everyone who reads the same workers finds the same team."""

    run: Run
    workers: Sequence[Worker]
    on_gpu: bool

    @property
    def is_enough(self) -> bool:
        return len(self.workers) >= self.run.nodes

    def has(self, name: str) -> bool:
        return any(worker.name == name for worker in self.workers)

    @property
    def threads(self) -> int:
        """The same on every node, since they decide how sums are rounded."""
        shares = (each.cores // (each.gpus if self.on_gpu else self.run.ranks) for each in self.workers)
        return self.run.threads or max(min(shares), 1)


def team_of(session: Session, run: Run, workers: Sequence[Worker]) -> Team:
    """On GPUs if there are enough, and else on cores. If neither has enough, the larger."""
    if run.kind == "script":
        role = session.get_one(User, run.owner).role
        workers = [each for each in workers if role in claims.ROLES_OF_SCRIPTS[each.scripts_from]]
    teams = []
    for on_gpu in {"auto": (True, False), "cuda": (True,), "cpu": (False,)}[run.wanted_device]:
        groups: defaultdict[str, list[Worker]] = defaultdict(list)
        for each in workers:
            if (
                each.node_group
                and each.gpus >= run.ranks * on_gpu
                and each.memory_bytes >= run.host_memory(on_gpu)
            ):
                groups[each.node_group].append(each)
        teams.append(Team(run, max((groups[key] for key in sorted(groups)), key=len, default=[]), on_gpu))
    return max(teams, key=lambda team: min(len(team.workers), run.nodes))


def waiting_teams(session: Session) -> list[Team]:
    """Of the runs that enough workers are alive for. The others hold nobody up."""
    runs = session.scalars(select(Run).where(_IS_WAITING, exists().where(_IS_TAKEN))).all()
    # Runs of one experiment that ask for the same are alike to the queue, so the first stands for them all.
    firsts = select(func.min(Run.id)).where(_IS_WAITING)
    firsts = firsts.group_by(
        Run.experiment_id, Run.priority, Run.nodes, Run.ranks, Run.wanted_device, Run.cpu_memory_bytes
    )
    others = session.scalars(select(Run).where(Run.id.in_(firsts)).order_by(*OWN_ORDER)).all()
    if not others:
        return []
    workers, full = list_workers(session), fairness.at_their_limit(session)
    teams = (
        team_of(session, run, workers) for run in dict.fromkeys([*runs, *others]) if run.owner not in full
    )
    return [team for team in teams if team.is_enough]


def next_team(session: Session, worker: str, queues: Sequence[claims.JobQueue[Run]]) -> Team | None:
    """That of the run which this worker has to join before it takes any other.

    `queues` are its queue for cores and its queue for GPUs.
    """
    teams = {team.run.id: team for team in waiting_teams(session) if team.has(worker)}
    if not teams:
        return None
    gathering = select(Run.id).where(Run.id.in_(teams), exists().where(_IS_TAKEN)).order_by(Run.id)
    if (oldest := session.scalar(gathering.limit(1))) is not None:
        return teams[oldest]
    for on_gpu, queue in enumerate(queues):
        ids = [run_id for run_id, team in teams.items() if team.on_gpu == on_gpu]
        line = fairness.line(session, queue.accepts | Run.id.in_(ids), queue.takes)
        if line and line[0].run_id in teams:
            return teams[line[0].run_id]
    return None


def take_seat(session: Session, team: Team, seat: Seat) -> Run | None:
    """None if the run has all that it needs, or this worker already."""
    run = session.scalar(select(Run).filter_by(id=team.run.id, status="queued").with_for_update())
    if run is None or len(taken := taken_seats(session, run)) >= run.nodes:
        return None
    if any(each.worker == seat.worker for each in taken):
        return None
    run.threads = run.threads or team.threads
    seat.run_id, seat.attempt, seat.on_gpu = run.id, run.attempt + 1, team.on_gpu
    leave_seat(session, seat)  # One of its own that has lapsed.
    seat.lease_expires_at = now(WAITING_SECONDS)
    session.add(seat)
    return run


def taken_seats(session: Session, run: Run) -> Sequence[Seat]:
    return session.scalars(
        select(Seat).join(Run, _IS_TAKEN).where(Run.id == run.id).order_by(Seat.worker)
    ).all()


def seats_of(session: Session, run_id: int, attempt: int) -> Sequence[Seat]:
    """By rank, of an attempt that has started."""
    return session.scalars(select(Seat).filter_by(run_id=run_id, attempt=attempt).order_by(Seat.rank)).all()


def leave_seat(session: Session, seat: Seat) -> None:
    session.execute(
        delete(Seat).filter_by(run_id=seat.run_id, attempt=seat.attempt, worker=seat.worker, rank=None)
    )


def start_if_gathered(session: Session, team: Team, lease_seconds: float) -> None:
    """The caller has locked the run. The first of its workers holds its lease, and stores what it reports."""
    run = team.run
    seats = [
        each for each in taken_seats(session, run) if team.has(each.worker) and each.on_gpu == team.on_gpu
    ]
    earlier = Seat.run_id == run.id, Seat.attempt <= run.attempt
    is_still_running = session.scalar(select(exists().where(*earlier, Seat.lease_expires_at >= now())))
    if len(seats) < run.nodes or is_still_running or fairness.room_of(session, run.owner) == 0:
        return
    for rank, seat in enumerate(seats[: run.nodes]):
        seat.rank, seat.lease_expires_at = rank, now(lease_seconds)
    session.flush()
    session.execute(delete(Seat).where(Seat.run_id == run.id, Seat.rank.is_(None) | earlier[1]))
    claims.lease(
        session,
        claims.JobQueue(Run, IS_READY, Run.ranks.expression),
        Run.id == run.id,
        seats[0].worker,
        lease_seconds,
    )
    fairness.note_turn(session, run.owner)
    session.refresh(run)


def what_is_missing(session: Session, run: Run, workers: Sequence[Worker]) -> str:
    team = team_of(session, run, workers)
    if team.is_enough:
        return f"Waiting for {run.nodes} workers to be free at once: {len(taken_seats(session, run))} so far."
    needs = [counted(run.ranks, "GPU")] * (run.wanted_device == "cuda")
    needs.append(f"{show_bytes(run.host_memory(team.on_gpu))} of memory")
    causes = [f"{len(team.workers)} can be joined"]
    if silent := sum(each.node_group is None for each in workers):
        causes.append(f"{counted(silent, 'worker has', 'workers have')} no NORMLAB_NODE_ADDRESS")
    if len(groups := sorted({each.node_group for each in workers if each.node_group})) > 1:
        causes.append(f"workers of {' and of '.join(groups[:3])} are never joined")
    return f"Waiting for {run.nodes} workers, each with {' and '.join(needs)}: {'; '.join(causes)}."
