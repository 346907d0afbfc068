"""Takes a run back to its newest saved state that is whole."""

from functools import partial
from pathlib import Path

from sqlalchemy import delete
from sqlalchemy.orm import Session

from normlab.service.store import checkpoints, logs, metrics, statistics
from normlab.service.store.columns import now
from normlab.service.store.files import Storage, describe_files
from normlab.service.store.tables import Checkpoint, ResumeState, Run
from normlab_workers.supervisor.journal import Journal


def rewind_to_saved_state(journal: Journal[Run], storage: Storage, scratch: Path) -> Path | None:
    """Forget all that the run recorded after that state, and return the state's local folder, if any."""
    for state in journal.write(lambda session, run: checkpoints.list_states(session, run.id)):
        folder = scratch / f"resume-{state.step}"
        if journal.patiently(partial(_fetch_whole, storage, state, folder)):
            journal.write(partial(_rewind, saved_step=state.step))
            return folder
        journal.write(partial(_report_damage, step=state.step))
    journal.write(partial(_rewind, saved_step=None))
    return None


def fetch_newest_state(journal: Journal[Run], storage: Storage, scratch: Path) -> Path | None:
    """For a node that follows the one which has rewound the run."""
    for state in journal.write(lambda session, run: checkpoints.list_states(session, run.id)):
        if not journal.patiently(partial(_fetch_whole, storage, state, scratch / "resume")):
            raise OSError(f"The state saved at step {state.step:,} arrived damaged.")
        return scratch / "resume"
    return None


def _fetch_whole(storage: Storage, state: ResumeState, folder: Path) -> bool:
    try:
        storage.get(state.folder, folder)
    except FileNotFoundError:
        return False
    return describe_files(folder) == state.files


def _report_damage(session: Session, run: Run, step: int) -> None:
    logs.write(session, run.id, f"The state saved at step {step:,} is corrupt or missing, so it is not used.")


def _rewind(session: Session, run: Run, saved_step: int | None) -> None:
    if not run.interruptions:
        return
    kept_step = -1 if saved_step is None else saved_step
    metrics.drop_after(session, run.id, kept_step)
    statistics.drop_after(session, run.id, kept_step)
    checkpoints.drop_states_after(session, run.id, kept_step)
    session.execute(delete(Checkpoint).where(Checkpoint.run_id == run.id, Checkpoint.step > kept_step))

    run.step = run.resumed_from_step = run.interruptions[-1].resumed_from_step = saved_step or 0
    run.interruptions[-1].resumed_at = now()
    logs.write(session, run.id, f"Attempt {run.attempt} resumes from step {run.step:,} on {run.worker}.")
