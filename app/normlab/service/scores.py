"""Which of a run's checkpoints to take."""

from collections.abc import Sequence

from normlab.scores.metrics import LOSS
from normlab.service.store.tables import Checkpoint, Run


def recommended_first(run: Run, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """`best`, unless the diagnosis found a problem and a repaired checkpoint does better on validation."""
    metric, is_sick = run.metric or LOSS, run.health in ("warning", "error")

    def order(checkpoint: Checkpoint) -> tuple[float, bool]:
        # `adapted` has seen the validation data, and is the user's to choose.
        competes = is_sick and checkpoint.ref != "adapted"
        score = checkpoint.scores.val.get(metric.name) if competes else None
        return metric.sort_key(score), checkpoint.ref != "best"

    return sorted(checkpoints, key=order)
