"""How a script's trial is scored and pruned: by the series that ranks it."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.comparison.tuning.pruning import check_steps, is_hopeless
from normlab.comparison.tuning.trials import TrialResult
from normlab.scores.metrics import Metric
from normlab.service.queue.trials import completed_curves
from normlab.service.store import metrics
from normlab.service.store.tables import Run
from normlab.service.tracked.ranking import best_of, ranking_series


class NothingToTune(Exception):
    """No trial has a score, and more of them would have none either."""


def metric_of(trials: Sequence[Run]) -> Metric:
    """Of trials that have all ended."""
    if metric := next((trial.metric for trial in trials if trial.score is not None), None):
        return metric
    if failed := next((trial for trial in trials if trial.error), None):
        assert failed.error is not None
        raise NothingToTune(f"No trial has a score. Run {failed.id} failed: {failed.error.message}")
    raise NothingToTune(
        "No trial has a score. The script has to log a finite one, as with run.log({'val/loss': loss}) "
        "on the run from normlab.track."
    )


def should_prune(session: Session, trial: Run) -> bool:
    curve = _curve(session, trial, trial.total_steps or _usual_length(session, trial))
    if not curve or trial.metric is None or trial.step == trial.total_steps:
        return False
    return is_hopeless(curve, completed_curves(session, trial), trial.metric)


def result_of(session: Session, trial: Run, *, is_pruned: bool) -> TrialResult:
    if trial.score is None:
        return TrialResult(outcome="diverged" if trial.metric else "completed")
    if is_pruned:
        return TrialResult(outcome="pruned", score=trial.score)
    curve = _curve(session, trial, trial.total_steps or trial.step)
    return TrialResult(outcome="completed", score=trial.score, curve=curve)


def _usual_length(session: Session, trial: Run) -> int:
    """For a script that does not state its steps: those of the earlier trials, if they all took as many."""
    earlier = select(Run.step, Run.trial_result).where(
        Run.experiment_id == trial.experiment_id, Run.point == trial.point, Run.trial < trial.round_start
    )
    lengths = {step for step, result in session.execute(earlier) if result and result.outcome == "completed"}
    return lengths.pop() if len(lengths) == 1 else 0


def _curve(session: Session, trial: Run, total_steps: int) -> list[float]:
    """The best score up to the first point at or after each check that the series has come to."""
    assert trial.tracking is not None
    if (name := ranking_series(trial.tracking)) is None or not total_steps:
        return []
    points = metrics.read_points(session, trial.id, name)
    ends = np.searchsorted(points["step"], check_steps(total_steps))
    bests = (
        best_of(name, points["value"][: end + 1], trial.tracking.higher_is_better)[1]
        for end in ends[ends < len(points)]
    )
    return [best for best in bests if best is not None]
