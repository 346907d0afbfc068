"""Deleting experiments, runs, datasets and models: into the trash, back out of it, and for good.

A row in the trash stays where it is, with a `trash_id` that hides it. No run there is queued or running.
A dataset or a model takes another name meanwhile, so that its own is free.
"""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import ColumnElement, case, delete, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.errors import Conflict, NotFound
from normlab.schema import team
from normlab.schema.events import Ended
from normlab.service import named, sources
from normlab.service.context import Service
from normlab.service.deleting import delete_with_files
from normlab.service.experiments import audited, lock_own_runs, whose
from normlab.service.integrity import BUILT_IN
from normlab.service.queue import transitions, trials
from normlab.service.store.checkpoints import published_as, run_folder, tidy_up_after
from normlab.service.store.columns import now
from normlab.service.store.database import including_trash
from normlab.service.store.runs import find_run
from normlab.service.store.tables import (
    Dataset,
    Experiment,
    Export,
    Model,
    Prediction,
    Run,
    RunSource,
    TrashEntry,
)

_NAMED: dict[str, type[Dataset | Model]] = {"dataset": Dataset, "model": Model}


def delete_experiment(service: Service, experiment_id: int) -> None:
    def change(session: Session) -> Sequence[str]:
        runs = lock_own_runs(service, session, experiment_id)
        return _hide_runs(service, session, runs[0].experiment, runs)

    delete_with_files(service, change)


def delete_run(service: Service, run_id: int) -> None:
    """An experiment goes with its last run. A trial has nothing to restore, and goes for good."""
    followers: list[Run] = []

    def change(session: Session) -> Sequence[str]:
        run = find_run(session, run_id)
        service.caller.require_own(run, f"Run {run_id}")
        experiment_id = run.experiment_id
        session.expire(run)  # It may change until it is locked.
        runs = lock_own_runs(service, session, experiment_id)
        if run not in runs:
            raise NotFound(f"There is no run {run_id}.")
        if run.trial is not None:
            service.caller.audit(session, "deleted", *audited(run))
            session.delete(run)
            return [run_folder(run_id)]
        if [each for each in runs if each.trial is None] == [run]:
            return _hide_runs(service, session, run.experiment, runs)
        run.experiment.deleted_runs = sorted({*run.experiment.deleted_runs, run_id})
        folders = _hide_runs(service, session, run, [run])
        followers[:] = trials.follow(session, run)
        return folders

    delete_with_files(service, change)
    tidy_up_after(service.database, service.storage, followers)


def delete_named(service: Service, kind: team.TrashKind, name: str) -> None:
    def change(session: Session) -> None:
        row = _find_named(session, kind, name)
        service.caller.require_own(row, repr(name))
        if (kind, name) == ("dataset", BUILT_IN):
            raise Conflict(f"{name!r} is built in, and cannot be deleted.")
        entry = _enter(service, session, row.owner, f"{kind} {name}", whose(row).removeprefix(", "))
        _rename(session, row, _name_in_trash(entry), entry.id)

    try:
        service.database.write_even_if_full(change)
    except IntegrityError:  # The foreign key decides, so a run submitted this instant is safe too.
        users = select(Run.experiment_id).where(_uses(kind, name)).distinct().order_by(Run.experiment_id)
        with service.database.reading() as session:
            ids = list(session.scalars(users.limit(11)))
        listed = ", ".join(map(str, ids[:10])) + (", …" if ids[10:] else "")
        raise Conflict(
            f"{name!r} is in use. Delete the experiments that train on it first: {listed}."
        ) from None


def restore(service: Service, entry_id: int) -> team.TrashEntry:
    try:
        with service.database.writing() as session, including_trash(session):
            entry = _lock_entry(service, session, entry_id)
            described = team.TrashEntry.model_validate(entry)
            if entry.kind in _NAMED:
                row = session.get_one(_NAMED[entry.kind], _name_in_trash(entry))
                assert isinstance(row, Dataset | Model)
                _rename(session, row, entry.key, None)
            else:
                _restore_runs(session, entry)
            service.caller.audit(session, "restored", f"{entry.kind} {entry.key}", entry.detail)
            session.delete(entry)
            return described
    except IntegrityError:
        raise Conflict(
            f"Another {described.kind} has its name now. Delete or rename that one first."
        ) from None


def purge(service: Service, entry_id: int, *, has_expired: bool = False) -> None:
    def change(session: Session) -> list[str]:
        with including_trash(session):
            entry = _lock_entry(service, session, entry_id)
            if not has_expired:
                service.caller.audit(session, "purged", f"{entry.kind} {entry.key}", entry.detail)
            session.delete(entry)
            if table := _NAMED.get(entry.kind):
                return list(
                    session.scalars(delete(table).filter_by(trash_id=entry_id).returning(table.folder))
                )
            gone = (
                delete(Run).where(_runs_under(entry)).returning(Run.id, Run.attempt, Run.kind, Run.trash_id)
            )
            runs = session.execute(gone).all()
            if entry.kind == "experiment":  # With the runs that were deleted from it earlier.
                session.execute(delete(Experiment).filter_by(id=int(entry.key)))
                session.execute(delete(TrashEntry).where(TrashEntry.id.in_({run.trash_id for run in runs})))
            return [run_folder(run.id) for run in runs if run.attempt or run.kind == "tracked"]

    try:
        delete_with_files(service, change)
    except IntegrityError:
        raise Conflict(f"Entry {entry_id} stays in the trash while runs there still need it.") from None
    sources.release_starting_points(service)


def empty(service: Service, owner: str | None = None, *, only_expired: bool = False) -> None:
    """A member's own entries, and for an administrator everyone's or `owner`'s."""
    owner = owner or (None if service.caller.role == "admin" else service.caller.name)
    query = select(TrashEntry.id).filter_by(**({"owner": owner.lower()} if owner else {}))
    if only_expired:
        query = query.where(TrashEntry.deleted_at < now(-team.TRASH_TIME.total_seconds()))
    with service.database.reading() as session:
        entry_ids = session.scalars(query.order_by(TrashEntry.id)).all()
    for entry_id in entry_ids:  # In this order, runs go before their dataset.
        with suppress(NotFound, Conflict):
            purge(service, entry_id, has_expired=only_expired)


def _hide_runs(
    service: Service, session: Session, subject: Run | Experiment, runs: list[Run]
) -> Sequence[str]:
    """Returns the folders of their predictions, which would soon expire anyway, and go for good."""
    ids = [run.id for run in runs]
    for run_id, label in published_as(session, ids):
        raise Conflict(
            f"Run {run_id} is published as {label}. Withdraw that first: normlab unpublish {label}"
        )
    subject.trash_id = _enter(service, session, subject.owner, *audited(subject)).id
    if isinstance(subject, Experiment):
        subject.idempotency_key = None
    for run in runs:
        if run.status == "running" and run.kind == "tracked":
            transitions.end_tracked(session, run, Ended(status="cancelled"))
        elif run.status == "running":  # Its worker notices that the lease has gone.
            run.stop_request = run.stop_request or "pause"
            transitions.interrupt(session, run, "pause", "")
    theirs = update(Run).where(Run.id.in_(ids)).execution_options(synchronize_session=False)
    status = case((Run.status == "queued", "paused"), else_=Run.status)
    session.execute(theirs.values(trash_id=subject.trash_id, status=status))
    session.execute(delete(Export).where(Export.run_id.in_(ids)))
    return session.scalars(
        delete(Prediction).where(Prediction.run_id.in_(ids)).returning(Prediction.folder)
    ).all()


def _restore_runs(session: Session, entry: TrashEntry) -> None:
    runs = (_runs_under(entry), Run.trash_id == entry.id)
    experiment_id = session.scalars(select(Run.experiment_id).where(*runs).with_for_update()).first()
    experiment = session.get_one(Experiment, experiment_id, with_for_update=True)
    needed = {
        experiment.trash_id,
        *session.scalars(select(Dataset.trash_id).join(Run).where(*runs)),
        *session.scalars(select(Model.trash_id).join(RunSource).join(Run).where(*runs)),
    }
    for other_id in needed - {None, entry.id}:
        other = session.get_one(TrashEntry, other_id)
        raise Conflict(
            f"It needs {other.kind} {other.key}. Restore that first: normlab trash restore {other.id}"
        )
    session.execute(update(Run).where(*runs).values(trash_id=None))
    experiment.trash_id = None
    if entry.kind == "run":
        experiment.deleted_runs = [each for each in experiment.deleted_runs if each != int(entry.key)]


def _runs_under(entry: TrashEntry) -> ColumnElement[bool]:
    return (Run.id if entry.kind == "run" else Run.experiment_id) == int(entry.key)


def _enter(service: Service, session: Session, owner: str, subject: str, detail: str) -> TrashEntry:
    service.caller.audit(session, "deleted", subject, detail)
    kind, _, key = subject.partition(" ")
    session.add(
        entry := TrashEntry(kind=kind, key=key, detail=detail, owner=owner, deleted_by=service.caller.name)
    )
    session.flush()
    return entry


def _lock_entry(service: Service, session: Session, entry_id: int) -> TrashEntry:
    if (entry := session.get(TrashEntry, entry_id, with_for_update=True)) is None:
        raise NotFound(f"The trash has no entry {entry_id}. `normlab trash list` shows what it has.")
    service.caller.require_own(entry, f"{entry.kind.capitalize()} {entry.key}")
    return entry


def _find_named(session: Session, kind: str, name: str) -> Dataset | Model:
    return named.find(session, Dataset, name) if kind == "dataset" else named.find(session, Model, name)


def _uses(kind: str, name: str) -> ColumnElement[bool]:
    return Run.dataset == name if kind == "dataset" else Run.source.has(model=name)


def _name_in_trash(entry: TrashEntry) -> str:
    """No name that a user gives has brackets."""
    return f"{entry.key} [{entry.id}]"


def _rename(session: Session, row: Dataset | Model, name: str, trash_id: int | None) -> None:
    """The runs in the trash follow it. Any other run that names it makes this fail."""
    columns = {column.name: getattr(row, column.name) for column in row.__table__.columns}
    session.add(type(row)(**columns | {"name": name, "trash_id": trash_id}))
    session.flush()
    if isinstance(row, Dataset):
        follow = update(Run).where(Run.dataset == row.name, Run.trash_id.is_not(None)).values(dataset=name)
    else:
        in_trash = select(Run.id).where(Run.trash_id.is_not(None))
        follow = (
            update(RunSource)
            .where(RunSource.model == row.name, RunSource.run_id.in_(in_trash))
            .values(model=name)
        )
    session.execute(follow, execution_options={"synchronize_session": False})
    session.delete(row)
    session.flush()
