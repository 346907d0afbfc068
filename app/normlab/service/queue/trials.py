"""How trials end, and how they follow the runs that wait for them. The caller has locked the runs."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.comparison.tuning.trials import TrialResult
from normlab.records import FINISHED
from normlab.service.queue import transitions
from normlab.service.store.tables import Run


def end(session: Session, trial: Run, result: TrialResult) -> None:
    """It has done its job whatever the result, even if it diverged."""
    trial.trial_result = result
    transitions.succeed(session, trial)


def completed_curves(session: Session, trial: Run) -> list[list[float]]:
    """Those of the earlier rounds, which decide whether this trial is stopped early."""
    if not trial.spec.get("prune", True):
        return []
    earlier = select(Run.trial_result).where(
        Run.experiment_id == trial.experiment_id, Run.point == trial.point, Run.trial < trial.round_start
    )
    return [result.curve for result in session.scalars(earlier) if result and result.outcome == "completed"]


def follow(session: Session, changed: Run) -> list[Run]:
    """Once no run at its point is queued, pause the trials; once none is left, cancel them. Returns them."""
    if not changed.trials_awaited:
        return []
    of_point = select(Run).filter_by(experiment_id=changed.experiment_id, point=changed.point)
    unfinished = session.scalars(
        of_point.where(Run.status.not_in(FINISHED)).order_by(Run.id).with_for_update()
    ).all()
    wishes = {run.status for run in unfinished if run.trial is None}
    trials = [run for run in unfinished if run.trial is not None and run.stop_request != "cancel"]
    for trial in trials:
        is_paused = trial.status == "paused" or trial.stop_request == "pause"
        if not wishes:
            transitions.cancel(session, trial)
        elif "queued" not in wishes and not is_paused:
            transitions.pause(session, trial)
        elif changed.status == "queued" and "queued" in wishes and is_paused:
            transitions.resume(session, trial)
    return trials
