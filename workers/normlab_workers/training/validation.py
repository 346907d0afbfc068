"""When to validate, which weights are the best so far, and when to give up."""

import math
from collections.abc import Callable

from torch import nn

from normlab.records import CheckpointRef, Scores, Series
from normlab.spec import NetworkPlan, Training, steps_per_epoch, total_steps
from normlab_workers.models.files import Tensors
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import Progress
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.evaluation import Evaluation, evaluate
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.state import ValidationHistory

MOST_VALIDATIONS = 50
# A batch's largest activation then stays in the cache, and a stop never waits long for it.
VALUES_IN_A_BATCH = 2**21
LARGEST_BATCH = 1024


class Validation:
    def __init__(
        self, split: DeviceSplit, training: Training, plan: NetworkPlan, train_rows: int, channel: Channel
    ) -> None:
        self.split = split
        self.batch_size = _batch_size(training, plan)
        self.history = ValidationHistory()
        self.best_weights: Tensors = {}
        self._early_stopping = training.early_stopping
        self._channel = channel
        self._last_step = total_steps(training, train_rows)
        epoch = steps_per_epoch(training, train_rows)
        self._interval = epoch * math.ceil(self._last_step / (epoch * MOST_VALIDATIONS))

    def is_due(self, step: int) -> bool:
        return (step % self._interval == 0 or step == self._last_step) and step > self.history.latest_step

    @property
    def out_of_patience(self) -> bool:
        rule = self._early_stopping
        return rule is not None and self.history.since_improvement >= rule.patience

    def score(self, model: nn.Module, step: int, ranks: Ranks, check_stop: Callable[[], None]) -> None:
        result = evaluate(model, self.split, self.batch_size, ranks, check_stop)
        values = {"val/loss": result.loss, "val/accuracy": result.accuracy}
        series = {name: Series(steps=[step], values=[value]) for name, value in values.items()}
        self._channel.send(Progress(step=step, series=series))
        if not math.isfinite(result.loss) and not all(p.isfinite().all() for p in model.parameters()):
            raise Diverged(step + 1, f"The weights were no longer finite after step {step}")

        history = self.history
        history.latest_step, history.latest = step, Scores(val_accuracy=result.accuracy, val_loss=result.loss)
        if not history.best_step or _rank(history.latest) > _rank(history.best):
            history.best_step, history.best, self.best_weights = step, history.latest, copy_weights(model)
        self._channel.log(
            f"Step {step:,} of {self._last_step:,}: val loss {result.loss:.4f}, "
            f"val accuracy {result.accuracy:.2%}{' (best)' if history.best_step == step else ''}"
        )
        self._count_patience(result, step)

    def checkpoints(self, step: int, weights: Tensors) -> dict[CheckpointRef, Checkpoint]:
        """`last`, which has these weights, and `best`, as far as they exist yet."""
        history = self.history
        checkpoints: dict[CheckpointRef, Checkpoint] = {}
        if history.best_step:
            checkpoints["best"] = Checkpoint(history.best_step, self.best_weights, history.best)
        if step:
            scores = history.latest if history.latest_step == step else Scores()
            checkpoints["last"] = Checkpoint(step, weights, scores)
        return checkpoints

    def _count_patience(self, result: Evaluation, step: int) -> None:
        if self._early_stopping is None:
            return
        history = self.history
        if result.accuracy > history.accuracy_to_beat:
            history.accuracy_to_beat = result.accuracy + self._early_stopping.min_delta
            history.since_improvement = 0
        else:
            history.since_improvement += 1
        if self.out_of_patience and step < self._last_step:
            self._channel.log(f"Stopping early: {history.since_improvement} validations without improvement.")


def _rank(scores: Scores) -> tuple[float, float]:
    """By accuracy. A small split has many ties, which the loss breaks."""
    assert scores.val_accuracy is not None
    assert scores.val_loss is not None
    return scores.val_accuracy, -scores.val_loss


def _batch_size(training: Training, plan: NetworkPlan) -> int:
    """A layer without running statistics scores differently at another batch size, so it gets its own."""
    layers = list(plan.walk())
    if not all(getattr(planned.layer, "track_running_stats", True) for planned in layers):
        return training.batch_size
    largest = max(
        math.prod(shape) for planned in layers for shape in (planned.input_shape, planned.output_shape)
    )
    return max(training.batch_size, min(VALUES_IN_A_BATCH // largest, LARGEST_BATCH))
