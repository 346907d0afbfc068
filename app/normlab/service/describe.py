"""Rows as the API and the pages show them."""

from collections.abc import Sequence

from sqlalchemy import exists, or_, select
from sqlalchemy.orm import Session, joinedload

from normlab.diagnosis import Diagnosis, diagnose
from normlab.schema.answers import WAITING_FOR_TRIALS, Experiment, Node, Run, StartingPoint
from normlab.service.queue import fairness, nodes
from normlab.service.store import tables
from normlab.service.store.checkpoints import published_as
from normlab.service.store.experiments import overview_of
from normlab.service.store.workers import list_workers
from normlab.spec import Spec
from normlab.text import counted, show_bytes

NO_WORKER = "Waiting for a worker: none is running, or the first is still warming up."


def describe_experiment(session: Session, row: tables.Experiment) -> Experiment:
    runs = describe_runs(session, row.runs)
    return Experiment(**dict(overview_of(row)), spec=row.spec, warnings=row.warnings, runs=runs)


def describe_run(session: Session, row: tables.Run) -> Run:
    return describe_runs(session, [row])[0]


def describe_runs(session: Session, rows: Sequence[tables.Run]) -> list[Run]:
    any_queued = any(row.status == "queued" for row in rows)
    workers = list_workers(session) if any_queued else []
    runs = [Run.model_validate(row) for row in rows]
    places, limits = fairness.places(session, rows), fairness.at_their_limit(session) if any_queued else {}
    for run, row in zip(runs, rows, strict=True):
        run.waiting_for, run.queue_place = _waiting_for(session, row, workers), places.get(row.id)
        if row.status == "queued" and row.owner in limits:
            run.waiting_for = f"{row.owner} may train {counted(limits[row.owner], 'run')} at a time."
        if row.nodes > 1:
            run.workers = [Node.model_validate(seat) for seat in nodes.seats_of(session, row.id, row.attempt)]
    by_id = {run.id: run for run in runs}
    _add_sources(session, by_id)
    _add_reruns(session, by_id)
    for run_id, label in published_as(session, by_id):
        by_id[run_id].published_as.append(label)
    return runs


def _add_reruns(session: Session, runs: dict[int, Run]) -> None:
    origin = tables.Experiment.origin_run_id
    query = select(origin, tables.Run.id).join(tables.Experiment.runs).where(origin.in_(runs))
    for origin_id, run_id in session.execute(query.order_by(tables.Run.id)):
        assert origin_id is not None
        runs[origin_id].reruns.append(run_id)


def _add_sources(session: Session, runs: dict[int, Run]) -> None:
    """What these runs started from, and which runs started from them."""
    table = tables.RunSource
    query = (
        select(table)
        .where(or_(table.run_id.in_(runs), table.start_run_id.in_(runs)))
        .options(joinedload(table.starting_point))
    )
    is_listed = exists().where(
        tables.Run.id == table.run_id, tables.Run.trial.is_(None), tables.Run.trash_id.is_(None)
    )
    for source in session.scalars(query.where(or_(table.run_id.in_(runs), is_listed)).order_by(table.run_id)):
        if run := runs.get(source.run_id):
            run.model, run.model_hash = source.model, source.model_hash
            run.started_from = (
                StartingPoint.model_validate(source.starting_point) if source.starting_point else None
            )
        if source.start_run_id in runs:
            runs[source.start_run_id].continued_by.append(source.run_id)


def diagnosis_of(run: tables.Run) -> Diagnosis | None:
    """A trained run's follows from its measurements. A tracked run's is what it reported."""
    if run.tracking is not None:
        return _reported_diagnosis(run.tracking)
    if run.measurements is None:
        return None
    diagnosis = diagnose(Spec.model_validate(run.spec), run.measurements)
    diagnosis.findings += run.instabilities or ()  # Last, since the measured causes come with a fix.
    return diagnosis


def _reported_diagnosis(tracking: tables.Tracking) -> Diagnosis | None:
    if not tracking.findings:
        return tracking.diagnosis
    return (tracking.diagnosis or Diagnosis(findings=[])).after(tracking.findings)


def _waiting_for(session: Session, run: tables.Run, workers: Sequence[tables.Worker]) -> str | None:
    if run.status != "queued":
        return None
    if run.kind == "script":
        if not (workers := [each for each in workers if each.scripts_from != "nobody"]):
            return "Waiting for a worker that runs scripts: start one with NORMLAB_RUN_CODE=1."
        is_admins = session.get_one(tables.User, run.owner).role == "admin"
        if not (workers := [each for each in workers if is_admins or each.scripts_from == "members"]):
            return "Waiting for a worker that runs scripts as a separate user, as a member's need."
    if run.nodes > 1 and workers:
        is_tuning = run.trials_awaited and nodes.team_of(session, run, workers).is_enough
        return WAITING_FOR_TRIALS if is_tuning else nodes.what_is_missing(session, run, workers)
    if run.wanted_device == "cuda" and run.ranks > (most := max((each.gpus for each in workers), default=0)):
        wanted = "a GPU" if run.ranks == 1 else f"{run.ranks} GPUs"
        available = f"the most that one has is {most}" if most else "none that is running has one"
        return f"Waiting for a worker with {wanted}: {available}."
    if not workers:
        return NO_WORKER
    return _lack_of_memory(run, workers) or (WAITING_FOR_TRIALS if run.trials_awaited else None)


def _lack_of_memory(run: tables.Run, workers: Sequence[tables.Worker]) -> str | None:
    """Why none of these workers could take the run even when idle, if its memory is the reason."""
    ways = [(run.cpu_memory_bytes, each.memory_bytes) for each in workers if run.wanted_device != "cuda"]
    if run.wanted_device != "cpu":
        ways += [(run.gpu_host_memory_bytes, each.memory_bytes) for each in workers if each.gpus >= run.ranks]
    if not ways:
        return None
    needed, offered = min(ways, key=lambda way: way[0] - way[1])
    if needed <= offered:
        return None
    return (
        f"Waiting for a worker with {show_bytes(needed)} of memory: the most that one has is "
        f"{show_bytes(offered)}. Make the run smaller, or raise NORMLAB_WORKER_MEMORY_BYTES."
    )
