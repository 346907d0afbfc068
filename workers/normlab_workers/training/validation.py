"""When to validate, which weights are the best so far, and when to give up."""

import math
from collections.abc import Callable

from torch import nn

from normlab.comparison.tuning.pruning import check_steps, is_hopeless
from normlab.comparison.tuning.trials import TrialResult
from normlab.records import CheckpointRef, Scores, Series
from normlab.scores.metrics import LOSS
from normlab.spec import steps_per_epoch
from normlab.text import counted
from normlab_workers.models.files import Tensors
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import Progress, TrialOrders
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import ScoredSplit, Setup
from normlab_workers.training.state import ValidationHistory

MOST_VALIDATIONS = 50
# So many samples train for each that validates, which leaves validation about a twentieth of the time.
TRAINED_FOR_EACH_VALIDATED = 6
# With early stopping, a run's length may be only an upper bound that it never comes near.
MOST_EPOCHS_BETWEEN_CHANCES_TO_STOP = 10


class Validation:
    def __init__(self, setup: Setup, channel: Channel, trial: TrialOrders | None = None) -> None:
        self.history = ValidationHistory()
        self.best_weights: Tensors = {}
        self._setup, self._channel = setup, channel
        self._partly_scored: dict[str, ScoredSplit] = {}
        self._metric, self._last_step = setup.task.metric, setup.total_steps
        self._early_stopping = setup.spec.training.early_stopping
        epoch = steps_per_epoch(setup.spec.training, len(setup.dataset.train))
        if setup.val.has_windows:  # An epoch of windows may be far longer than the run.
            epoch = min(
                epoch, math.ceil(TRAINED_FOR_EACH_VALIDATED * len(setup.val) / setup.spec.training.batch_size)
            )
        epochs = math.ceil(self._last_step / (epoch * MOST_VALIDATIONS))
        self._usual_interval = epoch * epochs
        self._interval = epoch * (
            min(epochs, MOST_EPOCHS_BETWEEN_CHANCES_TO_STOP) if self._early_stopping else epochs
        )
        self._trial, self._check_steps = trial, check_steps(self._last_step) if trial else []

    def is_due(self, step: int) -> bool:
        return (step % self._interval == 0 or step == self._last_step) and step > self.history.latest_step

    def early_steps(self) -> list[int]:
        """Some of the validations in the first fiftieth of the run, where it may well stop."""
        counts = [*range(1, 16), *(2**power for power in range(4, 31))]
        return [step for count in counts if (step := count * self._interval) < self._usual_interval]

    @property
    def out_of_patience(self) -> bool:
        rule = self._early_stopping
        return rule is not None and self.history.since_improvement >= rule.patience

    @property
    def has_given_up(self) -> bool:
        return self.out_of_patience or self.history.is_pruned

    def score(self, model: nn.Module, step: int, ranks: Ranks, check_stop: Callable[[], None]) -> None:
        scored = self._setup.evaluate(model, self._setup.val, ranks, check_stop)
        metrics = dict.fromkeys((LOSS, self._setup.task.batch_metric, self._metric))
        followed = {metric: scored.score(metric) for metric in metrics}
        scores = {metric.name: value for metric, value in followed.items()}
        series = {
            f"val/{each.name}": Series(steps=[step], values=[value]) for each, value in followed.items()
        }
        self._channel.send(Progress(step=step, series=series))
        if not math.isfinite(scores[LOSS.name]) and not all(p.isfinite().all() for p in model.parameters()):
            raise Diverged(step + 1, f"The weights were no longer finite after step {step}")

        history = self.history
        history.latest_step, history.latest = step, Scores(val=scores, thresholds=scored.task.thresholds)
        self._partly_scored["latest"] = scored
        keeps_last = self._setup.spec.training.keep == "last"
        if (
            keeps_last
            or not history.best_step
            or self._sort_key(history.latest) < self._sort_key(history.best)
        ):
            self._partly_scored["best"] = scored
            history.best_step, history.best, self.best_weights = step, history.latest, copy_weights(model)
        shown = ", ".join(f"val {metric.label} {metric.show(value)}" for metric, value in followed.items())
        mark = " (best)" if history.best_step == step and not keeps_last else ""
        self._channel.log(f"Step {step:,} of {self._last_step:,}: {shown}{mark}")
        self._count_patience(scores[self._metric.name], step)

    def complete_scores(self) -> None:
        """Training follows a few scores. The others are worked out only for weights that are kept."""
        for field, scored in self._partly_scored.items():
            setattr(self.history, field, Scores(val=scored.scores, thresholds=scored.task.thresholds))
        self._partly_scored.clear()

    def is_check_due(self, step: int) -> bool:
        return step in self._check_steps[len(self.history.checks) :]

    def check_trial(self, model: nn.Module, step: int, ranks: Ranks, check_stop: Callable[[], None]) -> None:
        """Prunes it if it is hopeless. Between validations it takes a score that chooses no checkpoint."""
        assert self._trial is not None
        history, metric = self.history, self._metric
        seen = [*history.checks, *([history.best.val[metric.name]] if history.best_step else [])]
        if history.latest_step != step:
            seen.append(self._setup.evaluate(model, self._setup.val, ranks, check_stop).score(metric))
        history.checks = [*history.checks, min(seen, key=metric.sort_key)]
        history.is_pruned = is_hopeless(history.checks, self._trial.completed_curves, metric)
        if history.is_pruned:
            shown = metric.show(history.checks[-1])
            self._channel.log(
                f"Pruned at step {step:,}: val {metric.label} {shown} trails the earlier trials."
            )

    def trial_result(self) -> TrialResult:
        history = self.history
        score = history.checks[-1] if history.is_pruned else history.best.val[self._metric.name]
        return TrialResult(
            outcome="pruned" if history.is_pruned else "completed",
            score=score if math.isfinite(score) else None,
            loss=history.best.val_loss,
            curve=history.checks,
        )

    def checkpoints(self, step: int, weights: Tensors) -> dict[CheckpointRef, Checkpoint]:
        """`last`, which has these weights, and `best`, as far as they exist yet."""
        self.complete_scores()
        history = self.history
        checkpoints: dict[CheckpointRef, Checkpoint] = {}
        if history.best_step:
            checkpoints["best"] = Checkpoint(history.best_step, self.best_weights, history.best)
        if step:
            # Between validations, the latest thresholds are nearer the truth than none.
            unscored = Scores(thresholds=history.latest.thresholds)
            scores = history.latest if history.latest_step == step else unscored
            checkpoints["last"] = Checkpoint(step, weights, scores)
        return checkpoints

    def _sort_key(self, scores: Scores) -> list[float]:
        """A small split has many ties, which the loss breaks."""
        return [metric.sort_key(scores.val[metric.name]) for metric in (self._metric, LOSS)]

    def _count_patience(self, score: float, step: int) -> None:
        if self._early_stopping is None:
            return
        history, metric, margin = self.history, self._metric, self._early_stopping.min_delta
        if metric.sort_key(score) < metric.sort_key(history.score_to_beat):
            history.score_to_beat = score + (margin if metric.higher_is_better else -margin)
            history.since_improvement = 0
        else:
            history.since_improvement += 1
        if self.out_of_patience and step < self._last_step:
            self._channel.log(
                f"Stopping early: {counted(history.since_improvement, 'validation')} without improvement."
            )
