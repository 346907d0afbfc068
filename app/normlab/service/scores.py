"""Which of a run's checkpoints to take."""

from collections.abc import Sequence

from normlab.diagnosis.rules.running import gains_by_recalibrating
from normlab.scores.metrics import LOSS
from normlab.service.store.tables import Checkpoint, Run


def recommended_first(run: Run, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """`best`, unless the diagnosis found a problem or lagging statistics, and another one scores better."""
    metric, is_faulty = run.metric or LOSS, run.health in ("warning", "error")

    def order(checkpoint: Checkpoint) -> tuple[float, bool]:
        # `adapted` has seen the validation data, and is the user's to choose.
        score = checkpoint.scores.val.get(metric.name) if checkpoint.ref != "adapted" else None
        return metric.sort_key(score), checkpoint.ref != "best"

    by_score = sorted(checkpoints, key=order)
    # The measurements may take megabytes, so they are read only where they decide.
    is_recalibrated_ahead = bool(by_score) and by_score[0].ref == "recalibrated"
    if is_faulty or (is_recalibrated_ahead and run.measurements and gains_by_recalibrating(run.measurements)):
        return by_score
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.ref != "best")
