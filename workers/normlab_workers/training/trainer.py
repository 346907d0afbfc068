"""The training loop."""

import enum
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from normlab.diagnosis.measuring.recorder import ActivationRecorder, Recorder
from normlab.records import CheckpointRef
from normlab_kernels.ranks import Stopwatch
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import ActivationsRecorded, StatisticsRecorded, Train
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
from normlab_workers.training.validation import Validation

# Storing a report takes a core from training for a moment, and a chart should lag by under a second.
REPORT_SECONDS = 0.5
# The training score and the learning rate get about this many points, and at least one in so many steps.
SUMMARY_POINTS, MOST_STEPS_IN_A_SUMMARY = 200, 100
_NOT_WATCHING = nullcontext()


class Action(enum.IntEnum):
    """What is due after a step. The first rank decides, so that all ranks act at the same step."""

    NONE = 0
    REPORT = 1
    SAVE = 2
    STOP = 3


class Step(NamedTuple):
    number: int
    """From 1."""
    batch: Batch
    lr: float


class Trainer:
    def __init__(
        self,
        command: Train,
        channel: Channel,
        ranks: Ranks,
        save: Callable[[dict[CheckpointRef, Checkpoint], State], None] = lambda *_: None,
        learner_type: type[Learner] = Learner,
    ) -> None:
        self.setup = setup = Setup(command, rank_devices(command)[ranks.rank])
        self.learner, self.validation = learner_type(setup, ranks), Validation(setup, channel, command.trial)
        self.step = 0
        self.final: Snapshot | None = None
        """How the run stood when it finished, diverged or was stopped."""
        self.training_time = Stopwatch()

        self._channel, self._ranks, self._save = channel, ranks, save
        self._series, self._train_score = SeriesLog(channel), TrainScore(setup.task, ranks)
        # Nobody reads a trial's layer statistics.
        norms = [] if command.trial else planned_norms(self.model, setup.plan)
        self._recorder = Recorder(norms, setup.total_steps, self.validation.early_steps())
        self._activations = ActivationRecorder(self.model, norms, setup.total_steps)
        self._activation_bytes: int | None = None
        self._summary_steps = min(math.ceil(setup.total_steps / SUMMARY_POINTS), MOST_STEPS_IN_A_SUMMARY)
        self._report_at, self._save_at = 0.0, math.inf
        if command.resume_folder is not None:
            self._restore(read_state(command.resume_folder))

    @property
    def model(self) -> nn.Module:
        return self.learner.model

    def run(self) -> None:
        """Trains to the end, or raises `Interrupted` or `Diverged`, on all ranks alike."""
        try:
            self.start()
            while not self.is_finished:
                self.take_step()
        except (Interrupted, Diverged) as cause:
            self.close(cause)
            raise
        self.close()

    def start(self) -> None:
        if self.step == 0:
            self._record_statistics(0)
        self._validate()  # A stop may have cut it short.
        self._save_at = time.monotonic() + self.setup.spec.checkpoints.every_seconds

    @property
    def is_finished(self) -> bool:
        return self.step >= self.setup.total_steps or self.validation.has_given_up

    def take_step(self) -> None:
        step = self.next_step()
        outputs, loss = self.learn(step)
        self.after_step(step, outputs, loss)

    def next_step(self) -> Step:
        with self.training_time:
            number = self.step + 1
            return Step(number, self.setup.batches.at(number, self._ranks), self.lr_at(number))

    def lr_at(self, number: int) -> float:
        return learning_rate(self.setup.spec.training, number, self.setup.total_steps)

    def is_watched(self, number: int) -> bool:
        """Whether this step's statistics are recorded."""
        return self._recorder.is_due(number)

    @contextmanager
    def watching(self, number: int) -> Iterator[None]:
        """To put around the forward and backward pass of a step that `is_watched`."""
        with self._recorder.watching(number), self._activations.watching(number):
            yield

    def stretch_ahead(self) -> int:
        """How many steps with whole batches follow, of which only the last may be watched or validated."""
        most = self.setup.batches.whole_ahead(self.step + 1) if self.step else 0  # The first is measured.
        numbers = range(self.step + 1, self.step + most)
        ends = (each - self.step for each in numbers if self.is_watched(each) or self._is_scored(each))
        return next(ends, most)

    def after_stretch(self, batch: Batch, outputs: Tensor, losses: list[float]) -> None:
        """As `after_step` for each of those steps, whose rows follow one another."""
        first, last, size = self.step + 1, self.step + len(losses), batch.samples // len(losses)
        with self.training_time:
            self._series.extend(TRAIN_LOSS, first, losses[:-1])
            start = 0
            for number in range(first + -first % self._summary_steps, last, self._summary_steps):
                end = (number + 1 - first) * size
                self._train_score.add(outputs[start:end], batch.targets[start:end], end - start)
                self._summarize(number)
                start = end
            rest = Batch(batch.inputs[start:], batch.targets[start:], batch.samples - start)
        self.step = last - 1
        self.after_step(Step(last, rest, self.lr_at(last)), outputs[start:], losses[-1])

    def learn(self, step: Step) -> tuple[Tensor, Tensor | float]:
        """The outputs and the loss. The weights are updated, unless the loss is not finite."""
        number, batch, lr = step
        with self.training_time:
            with self.watching(number) if self.is_watched(number) else _NOT_WATCHING:
                outputs, loss = self.learner.differentiate(batch) if number > 1 else self._measured(batch)
            if not _has_diverged(loss):
                self.learner.update(lr)
        return outputs, loss

    def after_step(self, step: Step, outputs: Tensor, loss: Tensor | float) -> None:
        """Records the step, and then reports, stops, validates or saves, as each is due."""
        with self.training_time:
            self._record(step, outputs, loss)
            action = self._ranks.agree(self._due_action())
            if action or self._is_scored(self.step):
                self.report()
        if action == Action.STOP:
            raise Interrupted
        self._validate()
        if action == Action.SAVE and self.step < self.setup.total_steps:
            snapshot = self._snapshot()
            self._save(snapshot.checkpoints, snapshot.state)
            self._save_at = time.monotonic() + self.setup.spec.checkpoints.every_seconds

    def close(self, cause: Interrupted | Diverged | None = None) -> None:
        """Sets `final`, while the other ranks are still there to take part."""
        if isinstance(cause, Diverged):
            if cause.step <= self.setup.total_steps:
                self._record_statistics(cause.step)
            self.step = min(self.step, cause.step - 1)
        self.final = self._snapshot()

    def _record(self, step: Step, outputs: Tensor, loss: Tensor | float) -> None:
        number, batch, _ = step
        self._series.add(TRAIN_LOSS, number, loss)
        if _has_diverged(loss):
            self._series.flush()  # raises Diverged
        self.step = number
        self._train_score.add(outputs, batch.targets, batch.samples)
        if number % self._summary_steps == 0 or number == 1 or self.validation.is_due(number):
            self._summarize(number)
        if self.is_watched(number):
            self._record_statistics(number)

    def _summarize(self, number: int) -> None:
        self._series.add(self._train_score.name, number, self._train_score.read())
        self._series.add("lr", number, self.lr_at(number))

    def _is_scored(self, number: int) -> bool:
        return self.validation.is_due(number) or self.validation.is_check_due(number)

    def _measured(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Also counts the bytes that autograd saves, apart from the model's own tensors."""
        own = {
            each.untyped_storage().data_ptr() for each in (*self.model.parameters(), *self.model.buffers())
        }
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()  # An output that held on to itself would never be freed.

        with saved_tensors_hooks(note, lambda tensor: tensor):
            outputs_and_loss = self.learner.differentiate(batch)
        self._activation_bytes = sum(size for address, size in sizes.items() if address not in own)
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
        if self.validation.is_due(self.step):
            with self._ranks.averaged(self.model):
                self.validation.score(self.model, self.step, self._ranks, self._check_stop)
            if self.validation.out_of_patience and not self._recorder.is_due(self.step):
                self._record_statistics(self.step)
        if self.validation.is_check_due(self.step):
            with self._ranks.averaged(self.model):
                self.validation.check_trial(self.model, self.step, self._ranks, self._check_stop)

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
        return self.validation.checkpoints(self.step, copy_weights(self.model))

    def _snapshot(self) -> Snapshot:
        self.validation.complete_scores()
        position = Position(
            step=self.step,
            training_seconds=self.training_time.seconds,
            validation=self.validation.history,
            activation_bytes=self._activation_bytes,
        )
        sections = {
            **self.learner.state(),
            "best": self.validation.best_weights,
            "train_score": self._train_score.state(),
        }
        with self._ranks.averaged(self.model):
            return Snapshot(State(position, sections), self.checkpoints())

    def _restore(self, state: State) -> None:
        self.step, self.training_time.seconds = state.position.step, state.position.training_seconds
        self._activation_bytes = state.position.activation_bytes
        self.learner.load_state(state.sections)
        self.validation.history = state.position.validation
        self.validation.best_weights = state.sections.get("best", {})
        self._train_score.load_state(state.sections["train_score"])


def _has_diverged(loss: Tensor | float) -> bool:
    """A loss that is still on a GPU is looked at later."""
    return isinstance(loss, float) and not math.isfinite(loss)
