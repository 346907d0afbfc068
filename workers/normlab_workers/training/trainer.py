"""The training loop."""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from normlab.datasets.format import open_dataset
from normlab.probes.recorder import Recorder
from normlab.records import CheckpointRef
from normlab.spec import plan_network, total_steps
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import StatisticsRecorded, Train
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import rank_devices
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.data.batches import Batches
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.examination import planned_norms
from normlab_workers.training.learner import Learner, reads_each_loss
from normlab_workers.training.metrics import TRAIN_LOSS, MetricLog, TrainAccuracy
from normlab_workers.training.optimizers import learning_rate
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.state import Position, State, read_state
from normlab_workers.training.validation import Validation

# Storing a report takes a core from training for a moment, and a chart should lag by under a second.
REPORT_SECONDS = 0.5
# The accuracy and the learning rate get about this many points, and at least one in so many steps.
SUMMARY_POINTS, MOST_STEPS_IN_A_SUMMARY = 200, 100


class Chore(enum.IntEnum):
    """What the clock or the supervisor asks for. The first rank decides, so that all act at the same step."""

    NONE = 0
    REPORT = 1
    SAVE = 2
    STOP = 3


@dataclass(frozen=True)
class Snapshot:
    state: State
    checkpoints: dict[CheckpointRef, Checkpoint]


class Trainer:
    def __init__(self, command: Train, channel: Channel, ranks: Ranks) -> None:
        spec, dataset = command.spec, open_dataset(command.dataset_folder)
        device = rank_devices(command)[ranks.rank]
        self.spec, self.dataset, self.device = spec, dataset, device
        self.plan = plan_network(spec.network, dataset.manifest.facts())
        self.total_steps = total_steps(spec.training, len(dataset.train))
        self.learner = Learner(spec, self.plan, dataset.manifest, device, ranks)
        self.batches = Batches(DeviceSplit(dataset.train, device), spec)
        self.validation = Validation(
            DeviceSplit(dataset.val, device), spec.training, self.plan, len(dataset.train), channel
        )
        self.step = 0
        self.training_seconds = 0.0
        self.final: Snapshot | None = None
        """How the run stood when it finished, diverged or was stopped."""

        self._channel, self._ranks = channel, ranks
        self._metrics, self._accuracy = MetricLog(channel), TrainAccuracy()
        self._recorder = Recorder(planned_norms(self.learner.model, self.plan), self.total_steps)
        self._summary_steps = min(math.ceil(self.total_steps / SUMMARY_POINTS), MOST_STEPS_IN_A_SUMMARY)
        self._report_at, self._save_at = 0.0, math.inf
        if command.resume_folder is not None:
            self._restore(read_state(command.resume_folder))

    def run(self, save: Callable[[Snapshot], None]) -> None:
        """Trains to the end, or raises `Interrupted` or `Diverged`, on all ranks alike."""
        try:
            self._loop(save)
        except Interrupted:
            self.final = self._snapshot()
            raise
        except Diverged as divergence:
            if divergence.step <= self.total_steps:
                self._record_statistics(divergence.step)
            self.step = min(self.step, divergence.step - 1)
            self.final = self._snapshot()
            raise
        self.final = self._snapshot()

    def _loop(self, save: Callable[[Snapshot], None]) -> None:
        if self.step == 0:
            self._record_statistics(0)
        self._validate()  # A stop may have cut it short.
        self._save_at = time.monotonic() + self.spec.checkpoints.every_seconds
        while self.step < self.total_steps and not self.validation.out_of_patience:
            started = time.monotonic()
            self._train_step()
            chore = self._ranks.agree(self._due_chore())
            if chore or self.validation.is_due(self.step):
                self.report()
            self.training_seconds += time.monotonic() - started
            if chore == Chore.STOP:
                raise Interrupted
            self._validate()
            if chore == Chore.SAVE and self.step < self.total_steps:
                save(self._snapshot())
                self._save_at = time.monotonic() + self.spec.checkpoints.every_seconds

    def _train_step(self) -> None:
        step = self.step + 1
        batch = self.batches.at(step, self._ranks)
        with self._recorder.watching(step):
            logits, loss = self.learner.differentiate(batch)
        self._metrics.add(TRAIN_LOSS, step, loss)
        if isinstance(loss, float) and not math.isfinite(loss):
            self._metrics.flush()  # raises Diverged
        lr = learning_rate(self.spec.training, step, self.total_steps)
        self.learner.update(lr)
        self.step = step
        self._accuracy.add(logits, batch.labels, batch.samples)
        if step % self._summary_steps == 0 or step == 1 or self.validation.is_due(step):
            self._metrics.add("train/accuracy", step, self._accuracy.read(self._ranks))
            self._metrics.add("lr", step, lr)
        if self._recorder.is_due(step):
            self._record_statistics(step)

    def _due_chore(self) -> Chore:
        if self._channel.stop is not None:
            return Chore.STOP
        now = time.monotonic()
        return Chore.SAVE if now >= self._save_at else Chore.REPORT if now >= self._report_at else Chore.NONE

    def report(self) -> None:
        self._metrics.flush()
        self._report_at = time.monotonic() + REPORT_SECONDS

    def _validate(self) -> None:
        if not self.validation.is_due(self.step):
            return
        with self._ranks.averaged(self.learner.model):
            self.validation.score(self.learner.model, self.step, self._ranks, self._check_stop)
        if self.validation.out_of_patience and not self._recorder.is_due(self.step):
            self._record_statistics(self.step)

    def _check_stop(self) -> None:
        if self._ranks.agree(self._channel.stop is not None):
            raise Interrupted

    def _record_statistics(self, step: int) -> None:
        if not reads_each_loss(self.device):
            self._metrics.flush()  # A GPU's run may have diverged some steps ago.
        with self._ranks.averaged(self.learner.model):
            layers = (
                self._recorder.snapshot()
                if step
                else self._recorder.initial(self.learner.model, self.batches.at(1, self._ranks).inputs)
            )
        if layers:
            self._channel.send(StatisticsRecorded(step=step, layers=layers))

    def checkpoints(self) -> dict[CheckpointRef, Checkpoint]:
        return self.validation.checkpoints(self.step, copy_weights(self.learner.model))

    def _snapshot(self) -> Snapshot:
        position = Position(
            step=self.step, training_seconds=self.training_seconds, validation=self.validation.history
        )
        sections = {
            **self.learner.state(),
            "best": self.validation.best_weights,
            "accuracy": self._accuracy.state(self._ranks),
        }
        with self._ranks.averaged(self.learner.model):
            return Snapshot(State(position, sections), self.checkpoints())

    def _restore(self, state: State) -> None:
        self.step, self.training_seconds = state.position.step, state.position.training_seconds
        self.learner.load_state(state.sections)
        self.validation.history = state.position.validation
        self.validation.best_weights = state.sections.get("best", {})
        self._accuracy.load_state(state.sections["accuracy"])
