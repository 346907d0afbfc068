"""One run of a stack. It calls the parts of the training loop, and leaves ordinary steps to the stack."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from normlab_workers.protocol import Train
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import rank_devices
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.attempt import Attempt, explained
from normlab_workers.training.learner import Learner
from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.trainer import Step


class StackedLearner(Learner):
    """The stack holds its weights and its optimizer's state, until something asks for the model."""

    copy_back: Callable[[], None] | None = None
    """Set while its own tensors are stale."""

    @property
    def model(self) -> nn.Module:
        self.refresh()
        return super().model

    def refresh(self) -> None:
        if self.copy_back is not None:
            self.copy_back()
            self.copy_back = None


class Result(NamedTuple):
    outputs: Tensor
    loss: float
    seconds: float
    """This run's share of the stacked step's time."""


class Member:
    step: Step
    """The one that it waits for the stack to take."""

    def __init__(self, command: Train, channel: Channel, reference: bool) -> None:
        self.channel, self.stream = channel, RandomStream(rank_devices(command)[0])
        with self.stream:
            self._attempt = Attempt(command, channel, reference, learner_type=StackedLearner)
        self._trainer, self._has_started = self._attempt.trainer, False
        assert isinstance(self._trainer.learner, StackedLearner)
        self.learner = self._trainer.learner

    def advance(self, result: Result | None) -> bool:
        """Goes on to the next step that can be stacked. False once the run has ended and sent its outcome.

        `result` is that of `step`. Without one, the run takes that step alone.
        """
        with self.stream:
            cause = None
            try:
                if self._train_until_ordinary_step(result):
                    return True
            except Exception as error:
                cause = error
            try:
                if cause is None or isinstance(cause, Interrupted | Diverged):
                    self._trainer.close(cause)
                outcome = self._attempt.end(cause)
            except Exception as error:
                outcome = explained(error, self.channel)
        self.channel.send(outcome)
        return False

    def _train_until_ordinary_step(self, result: Result | None) -> bool:
        trainer = self._trainer
        if not self._has_started:
            self._has_started = True
            trainer.start()
        elif result is None:
            trainer.after_step(self.step, *trainer.learn(self.step))
        else:
            trainer.training_time.seconds += result.seconds
            trainer.after_step(self.step, result.outputs, result.loss)
        while not trainer.is_finished:
            self.step = step = trainer.next_step()
            if step.batch.samples == self.learner.training.batch_size and not trainer.is_watched(step):
                return True
            trainer.after_step(step, *trainer.learn(step))
        return False
