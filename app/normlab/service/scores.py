"""What follows from a finished run's scores: where it goes wrong, and which checkpoint to take."""

from collections.abc import Sequence

from normlab.metrics import LOSS
from normlab.records import Evaluation
from normlab.scoring import class_scores
from normlab.service.store.tables import Checkpoint, Run


def evaluation_of(run: Run) -> Evaluation | None:
    """Release 0.1.0 kept only the confusion matrix, which gives each class's scores."""
    if run.evaluation is None and (matrix := run.confusion_matrix):
        return Evaluation(classes=class_scores(matrix))
    return run.evaluation


def recommended_first(run: Run, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """`best`, unless the diagnosis found a problem and a repaired checkpoint does better on validation."""
    metric, is_sick = run.metric or LOSS, run.health in ("warning", "error")

    def order(checkpoint: Checkpoint) -> tuple[float, bool]:
        # `adapted` has seen the validation data, and is the user's to choose.
        competes = is_sick and checkpoint.ref != "adapted"
        score = checkpoint.scores.val.get(metric.name) if competes else None
        return metric.sort_key(score), checkpoint.ref != "best"

    return sorted(checkpoints, key=order)
