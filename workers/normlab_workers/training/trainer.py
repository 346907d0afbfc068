"""The training loop."""

import enum
import math
import time
from collections.abc import Callable

from torch import Tensor, nn

from normlab.comparison.tuning.trials import TrialResult
from normlab.diagnosis.measuring.recorder import ActivationRecorder, Recorder
from normlab.records import CheckpointRef
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import ActivationsRecorded, StatisticsRecorded, Train
from normlab_workers.runtime.activations import saved_activations
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import rank_devices
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.examination import planned_norms
from normlab_workers.training.learner import Learner, reads_each_loss
from normlab_workers.training.optimizers import learning_rate
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.series import TRAIN_LOSS, SeriesLog, TrainScore
from normlab_workers.training.setup import Setup
from normlab_workers.training.state import Position, Snapshot, State, read_state
from normlab_workers.training.turns import Offer, Stepped, Turns
from normlab_workers.training.validation import Validation

# Storing a report takes a core from training for a moment, and a chart should lag by under a second.
REPORT_SECONDS = 0.5
# The training score and the learning rate get about this many points, and at least one in so many steps.
SUMMARY_POINTS, MOST_STEPS_IN_A_SUMMARY = 200, 100


class Action(enum.IntEnum):
    """What is due after a step. The first rank decides, so that all ranks act at the same step."""

    NONE = 0
    REPORT = 1
    SAVE = 2
    STOP = 3


class Trainer:
    def __init__(self, command: Train, channel: Channel, ranks: Ranks) -> None:
        self.setup = setup = Setup(command, rank_devices(command)[ranks.rank])
        self._learner, self._validation = Learner(setup, ranks), Validation(setup, channel, command.trial)
        self.step = 0
        self.final: Snapshot | None = None
        """How the run stood when it finished, diverged or was stopped."""

        self._channel, self._ranks = channel, ranks
        self._training_seconds = 0.0
        self._series, self._train_score = SeriesLog(channel), TrainScore(setup.task, ranks)
        # Nobody reads a trial's layer statistics.
        norms = [] if command.trial else planned_norms(self.model, setup.plan)
        self._recorder = Recorder(norms, setup.total_steps, self._validation.early_steps())
        self._activations = ActivationRecorder(self.model, norms, setup.total_steps)
        self._activation_bytes: int | None = None
        self._summary_steps = min(math.ceil(setup.total_steps / SUMMARY_POINTS), MOST_STEPS_IN_A_SUMMARY)
        self._report_at, self._save_at = 0.0, math.inf
        if command.resume_folder is not None:
            self._restore(read_state(command.resume_folder))

    @property
    def model(self) -> nn.Module:
        return self._learner.model

    def run(self, save: Callable[[Snapshot], None]) -> Turns[None]:
        """Trains to the end, or raises `Interrupted` or `Diverged`, on all ranks alike."""
        try:
            yield from self._loop(save)
        except Interrupted:
            self.final = self._snapshot()
            raise
        except Diverged as divergence:
            if divergence.step <= self.setup.total_steps:
                self._record_statistics(divergence.step)
            self.step = min(self.step, divergence.step - 1)
            self.final = self._snapshot()
            raise
        self.final = self._snapshot()

    def _loop(self, save: Callable[[Snapshot], None]) -> Turns[None]:
        if self.step == 0:
            self._record_statistics(0)
        self._validate()  # A stop may have cut it short.
        self._save_at = time.monotonic() + self.setup.spec.checkpoints.every_seconds
        while self.step < self.setup.total_steps and not self._validation.has_given_up:
            started = time.monotonic()
            yield from self._train_step()
            action = self._ranks.agree(self._due_action())
            if action or self._validation.is_due(self.step) or self._validation.is_check_due(self.step):
                self.report()
            self._training_seconds += time.monotonic() - started
            if action == Action.STOP:
                raise Interrupted
            self._validate()
            if action == Action.SAVE and self.step < self.setup.total_steps:
                save(self._snapshot())
                self._save_at = time.monotonic() + self.setup.spec.checkpoints.every_seconds

    def _train_step(self) -> Turns[None]:
        step = self.step + 1
        batch = self.setup.batches.at(step, self._ranks)
        lr = learning_rate(self.setup.spec.training, step, self.setup.total_steps)
        stepped = yield from self._offer(Offer(self._learner, step, batch, lr))
        outputs, loss = (stepped.outputs, stepped.loss) if stepped else self._step_alone(step, batch, lr)
        self._series.add(TRAIN_LOSS, step, loss)
        if _has_diverged(loss):
            self._series.flush()  # raises Diverged
        self.step = step
        self._train_score.add(outputs, batch.targets, batch.samples)
        if step % self._summary_steps == 0 or step == 1 or self._validation.is_due(step):
            self._series.add(self._train_score.name, step, self._train_score.read())
            self._series.add("lr", step, lr)
        if self._recorder.is_due(step):
            self._record_statistics(step)

    def _offer(self, offer: Offer) -> Turns[Stepped | None]:
        is_watched = offer.step == 1 or self._recorder.is_due(offer.step)
        if is_watched or offer.batch.samples < self.setup.spec.training.batch_size:
            return None
        offered = time.monotonic()
        stepped = yield offer
        # The time in between was mostly that of other runs.
        self._training_seconds += (stepped.seconds if stepped else 0) - (time.monotonic() - offered)
        return stepped

    def _step_alone(self, step: int, batch: Batch, lr: float) -> tuple[Tensor, Tensor | float]:
        with self._recorder.watching(step), self._activations.watching(step):
            outputs, loss = self._learner.differentiate(batch) if step > 1 else self._measured(batch)
        if not _has_diverged(loss):
            self._learner.update(lr)
        return outputs, loss

    def _measured(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        with saved_activations(self.model) as sizes:
            outputs_and_loss = self._learner.differentiate(batch)
        self._activation_bytes = sum(sizes.values())
        return outputs_and_loss

    def _due_action(self) -> Action:
        if self._channel.stop is not None:
            return Action.STOP
        now = time.monotonic()
        return (
            Action.SAVE if now >= self._save_at else Action.REPORT if now >= self._report_at else Action.NONE
        )

    def report(self) -> None:
        self._series.flush()
        self._report_at = time.monotonic() + REPORT_SECONDS

    def _validate(self) -> None:
        if self._validation.is_due(self.step):
            with self._ranks.averaged(self.model):
                self._validation.score(self.model, self.step, self._ranks, self._check_stop)
            if self._validation.out_of_patience and not self._recorder.is_due(self.step):
                self._record_statistics(self.step)
        if self._validation.is_check_due(self.step):
            with self._ranks.averaged(self.model):
                self._validation.check_trial(self.model, self.step, self._ranks, self._check_stop)

    def _check_stop(self) -> None:
        if self._ranks.agree(self._channel.stop is not None):
            raise Interrupted

    def _record_statistics(self, step: int) -> None:
        if not reads_each_loss(self.setup.device):
            self._series.flush()  # A GPU's run may have diverged some steps ago.
        with self._ranks.averaged(self.model):
            layers = (
                self._recorder.snapshot()
                if step
                else self._recorder.initial(self.model, self.setup.batches.at(1, self._ranks).inputs)
            )
        if layers:
            self._channel.send(StatisticsRecorded(step=step, layers=layers))
        if activations := self._activations.take():
            self._channel.send(ActivationsRecorded(step=step, layers=activations))

    def checkpoints(self) -> dict[CheckpointRef, Checkpoint]:
        return self._validation.checkpoints(self.step, copy_weights(self.model))

    def trial_result(self) -> TrialResult:
        return self._validation.trial_result()

    def _snapshot(self) -> Snapshot:
        position = Position(
            step=self.step,
            training_seconds=self._training_seconds,
            validation=self._validation.history,
            activation_bytes=self._activation_bytes,
        )
        sections = {
            **self._learner.state(),
            "best": self._validation.best_weights,
            "train_score": self._train_score.state(),
        }
        with self._ranks.averaged(self.model):
            return Snapshot(State(position, sections), self.checkpoints())

    def _restore(self, state: State) -> None:
        self.step, self._training_seconds = state.position.step, state.position.training_seconds
        self._activation_bytes = state.position.activation_bytes
        self._learner.load_state(state.sections)
        self._validation.history = state.position.validation
        self._validation.best_weights = state.sections.get("best", {})
        self._train_score.load_state(state.sections["train_score"])


def _has_diverged(loss: Tensor | float) -> bool:
    """A loss that is still on a GPU is looked at later."""
    return isinstance(loss, float) and not math.isfinite(loss)
