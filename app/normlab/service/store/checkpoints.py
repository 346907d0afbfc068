"""A run's stored folders: checkpoints for users, and states for resuming.

Each lies in `runs/<run>/<attempt>-<serial>`, so no attempt can overwrite another's files.
"""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import delete, select, union
from sqlalchemy.orm import Session

from normlab.errors import NotFound
from normlab.records import RECOMMENDED
from normlab.service.scores import recommended_first
from normlab.service.store.database import Database, including_trash
from normlab.service.store.files import Storage
from normlab.service.store.tables import Checkpoint, Job, Output, Publication, ResumeState, Run

# The older one is the way back when the newer turns out to be corrupt.
STATES_KEPT = 2
RUNS_FOLDER = "runs"


def run_folder(run_id: int) -> str:
    return f"{RUNS_FOLDER}/{run_id}"


def attempt_folder(run_id: int, attempt: int, serial: int) -> str:
    return f"{run_folder(run_id)}/{attempt}-{serial}"


def list_checkpoints(session: Session, run_id: int) -> Sequence[Checkpoint]:
    return session.scalars(select(Checkpoint).filter_by(run_id=run_id).order_by(Checkpoint.ref)).all()


def find_checkpoint(session: Session, run_id: int, ref: str) -> Checkpoint:
    """By name or by step. A step means the weights as trained, so the others go by name alone."""
    checkpoints = list_checkpoints(session, run_id)
    if ref == RECOMMENDED and checkpoints:
        return recommended_first(session.get_one(Run, run_id), checkpoints)[0]
    for checkpoint in checkpoints:
        if ref == checkpoint.ref or (ref == str(checkpoint.step) and checkpoint.ref in ("best", "last")):
            return checkpoint
    known = ", ".join(f"{checkpoint.ref} (step {checkpoint.step})" for checkpoint in checkpoints)
    raise NotFound(f"Run {run_id} has no checkpoint {ref!r}. It has: {known or 'none so far'}.")


def published_as(session: Session, run_ids: Collection[int]) -> list[tuple[int, str]]:
    """Each published version of these runs, such as `churn@2`, after its run's id."""
    query = select(Publication).where(Publication.run_id.in_(run_ids)).order_by("name", "version")
    return [(row.run_id, f"{row.name}@{row.version}") for row in session.scalars(query) if row.run_id]


def list_states(session: Session, run_id: int) -> Sequence[ResumeState]:
    """Newest first."""
    return session.scalars(
        select(ResumeState).filter_by(run_id=run_id).order_by(ResumeState.step.desc())
    ).all()


def add_state(session: Session, state: ResumeState) -> None:
    session.merge(state)
    for superseded in list_states(session, state.run_id)[STATES_KEPT:]:
        session.delete(superseded)


def drop_states_after(session: Session, run_id: int, step: int) -> None:
    session.execute(delete(ResumeState).where(ResumeState.run_id == run_id, ResumeState.step > step))


def remove_unused_folders(database: Database, storage: Storage, run_id: int, up_to_attempt: int) -> None:
    """Remove what no row names. A later attempt's folders are spared: their rows may be on the way."""
    tables = (Checkpoint, ResumeState, Output)
    named = union(*(select(table.folder).filter_by(run_id=run_id) for table in tables))
    with database.reading() as session, including_trash(session):
        in_use = set(session.scalars(named))
        is_deleted = session.scalar(select(Run.id).filter_by(id=run_id)) is None
    if is_deleted:
        storage.remove(run_folder(run_id))
    for name in storage.names(run_folder(run_id)):
        folder, attempt = f"{run_folder(run_id)}/{name}", name.partition("-")[0]
        if folder not in in_use and attempt.isdecimal() and int(attempt) <= up_to_attempt:
            storage.remove(folder)


def tidy_up_after(database: Database, storage: Storage, jobs: Iterable[Job]) -> None:
    """For the runs among jobs whose status has just changed. One that is running has a worker to do it."""
    for job in jobs:
        if isinstance(job, Run) and job.attempt and job.status != "running":
            remove_unused_folders(database, storage, job.id, job.attempt)
