"""Every change of a run's status but the claim. The caller has locked the run."""

from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import delete, insert, update
from sqlalchemy.orm import Session

from normlab.errors import Conflict
from normlab.records import FINISHED, InterruptionCause, RunError, Status
from normlab.schema.events import Ended
from normlab.service.store import checkpoints, logs
from normlab.service.store.columns import now
from normlab.service.store.tables import Interruption, Job, LogLine, ResumeState, Run
from normlab.text import counted

MAX_CRASHES_IN_A_ROW = 3


def set_status(job: Job, status: Status) -> None:
    """Any but running, which only a claim gives."""
    job.status = status
    job.lease_expires_at = job.stop_request = None
    if status in FINISHED:
        job.finished_at = now()


def count_crash(job: Job, cause: InterruptionCause) -> bool:
    """Whether the job has now crashed too often to be tried again."""
    if cause in ("crash", "worker_lost"):
        job.crashes_in_a_row += 1
    return job.crashes_in_a_row >= MAX_CRASHES_IN_A_ROW


def cancel(session: Session, run: Run) -> None:
    require_on_workers(run, "cancelled")
    if run.status in FINISHED:
        raise _forbidden(run, "cancelled")
    if run.status == "running":
        run.stop_request = "cancel"
    else:
        _end_cancelled(session, run)


def cancel_all(session: Session, runs: Sequence[Run]) -> None:
    """As `cancel` does, in a few statements. The objects of those that were waiting keep their old status."""
    waiting = {run.id: run for run in runs if run.kind != "tracked" and run.status in ("queued", "paused")}
    for run in runs:
        if run.id not in waiting:
            cancel(session, run)
    if waiting:
        ended = update(Run).where(Run.id.in_(waiting)).values(status="cancelled", finished_at=now())
        for statement in (ended, delete(ResumeState).where(ResumeState.run_id.in_(waiting))):
            session.execute(statement, execution_options={"synchronize_session": False})
        session.execute(
            insert(LogLine), [{"run_id": run.id, "message": _cancelled(run)} for run in waiting.values()]
        )


def pause(session: Session, run: Run) -> None:
    require_on_workers(run, "paused")
    if run.status == "queued":
        _enter(session, run, "paused", "Paused while it was queued.")
    elif run.status == "running" and run.stop_request != "cancel":
        run.stop_request = "pause"
    else:
        raise _forbidden(run, "paused")


def resume(session: Session, run: Run) -> None:
    require_on_workers(run, "resumed")
    if run.status == "paused":
        _enter(session, run, "queued", "Queued again.")
    elif run.stop_request == "pause":
        run.stop_request = None
    else:
        raise _forbidden(run, "resumed")


def succeed(session: Session, run: Run) -> None:
    steps = f" after {counted(run.step, 'step')}" if run.step or run.kind != "script" else ""
    _enter(session, run, "succeeded", f"Succeeded{steps}.")


def fail(session: Session, run: Run, error: RunError) -> None:
    run.error = error
    _enter(session, run, "failed", f"Failed ({error.code}): {error.message}")


def interrupt(session: Session, run: Run, cause: InterruptionCause, explanation: str) -> None:
    """End an attempt that did not finish the run. What happens next is what its user last asked for."""
    if run.stop_request == "cancel":
        _end_cancelled(session, run)
        return

    session.add(Interruption(run_id=run.id, attempt=run.attempt, cause=cause, step=run.step))
    if count_crash(run, cause):
        message = (
            f"It crashed {run.crashes_in_a_row} times in a row without saving any progress. {explanation}"
        )
        fail(session, run, RunError(code="crashed", message=message))
    else:
        status: Status = "paused" if run.stop_request == "pause" else "queued"
        message = f"Interrupted at step {run.step:,}, and now {status}. {explanation}"
        as_asked = cause == "pause" and status == "paused"
        _enter(session, run, status, f"Paused at step {run.step:,}." if as_asked else message)


def fall_silent(session: Session, run: Run) -> None:
    message = (
        "It stopped reporting: its process was killed, or cannot reach this service. "
        "On its machine, `normlab sync` sends whatever is left."
    )
    fail(session, run, RunError(code="crashed", message=message))


def await_records(session: Session, run: Run, running_until: datetime | None) -> None:
    """For a tracked run whose spool was sent without its end. If that arrives later, it counts."""
    if running_until is None:
        fail(session, run, RunError(code="crashed", message="Its process was killed before the run ended."))
    elif running_until < datetime.now(UTC):
        fall_silent(session, run)
    else:
        run.lease_expires_at, run.seconds_left = running_until, None


def hear_from(session: Session, run: Run, lease_seconds: float) -> None:
    """Renew a tracked run's lease. One that had fallen silent is running again."""
    if run.status != "running":
        run.status, run.error, run.finished_at = "running", None, None
        logs.write(session, run.id, "It is reporting again.")
    run.lease_expires_at = now(lease_seconds)


def end_tracked(session: Session, run: Run, ended: Ended) -> None:
    if ended.error is not None:
        fail(session, run, ended.error)
    elif ended.status == "cancelled":
        _end_cancelled(session, run)
    else:
        succeed(session, run)
    if ended.at is not None:
        run.finished_at = ended.at


def require_on_workers(run: Run, action: str) -> None:
    if run.kind == "tracked":
        raise Conflict(f"Run {run.id} cannot be {action}: it is tracked, so only its own script controls it.")


def require_trained(run: Run, action: str) -> None:
    require_on_workers(run, action)
    if run.kind == "script":
        raise Conflict(f"Run {run.id} cannot be {action}: only its own script has its network.")


def _end_cancelled(session: Session, run: Run) -> None:
    _enter(session, run, "cancelled", _cancelled(run))


def _cancelled(run: Run) -> str:
    return f"Cancelled at step {run.step:,}."


def _enter(session: Session, run: Run, status: Status, message: str) -> None:
    set_status(run, status)
    run.seconds_left = None
    logs.write(session, run.id, message)
    if status in FINISHED:
        checkpoints.drop_states_after(session, run.id, -1)


def _forbidden(run: Run, action: str) -> Conflict:
    state = "being cancelled" if run.stop_request == "cancel" else run.status
    return Conflict(f"Run {run.id} cannot be {action}: its status is {state}.")
