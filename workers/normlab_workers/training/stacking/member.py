"""One run of a stack. It calls the parts of the training loop, and leaves its ordinary steps to the stack."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from normlab_workers.models.files import Tensors
from normlab_workers.protocol import Train
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import rank_devices
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.attempt import Attempt, explained
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.learner import Learner
from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.stacking.tensors import Part
from normlab_workers.training.trainer import Trainer


class StackedLearner(Learner):
    """The stack holds its weights and its optimizer's state, and copies back each as it is asked for."""

    copy_back: Callable[[Part], None] | None = None
    """Set while a stack holds them."""

    @property
    def model(self) -> nn.Module:
        if self.copy_back is not None:
            self.copy_back("model")
        return super().model

    def differentiate(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        self.leave_stack()
        return super().differentiate(batch)

    def state(self) -> dict[str, Tensors]:
        self.leave_stack()
        return super().state()

    def leave_stack(self) -> None:
        if self.copy_back is not None:
            self.copy_back("model")
            self.copy_back("optimizer")
            self.copy_back = None


class Result(NamedTuple):
    """Of a stretch of steps. The outputs and the batch have their rows one step after another."""

    batch: Batch
    outputs: Tensor
    losses: list[float]
    seconds: float
    """This run's share of the stack's time."""


class Member:
    ahead: int
    """The most steps that the stack may take before this run needs its turn again."""

    def __init__(self, command: Train, channel: Channel, reference: bool) -> None:
        self.channel, self.stream = channel, RandomStream(rank_devices(command)[0])
        with self.stream:
            self._attempt = Attempt(command, channel, reference, learner_type=StackedLearner)
        self.trainer: Trainer = self._attempt.trainer
        self._has_started = False
        assert isinstance(self.trainer.learner, StackedLearner)
        self.learner = self.trainer.learner

    def advance(self, result: Result | None) -> bool:
        """Goes on to the next step that can be stacked. False once the run has ended and sent its outcome.

        Without a `result` from the stack, the run takes its next step alone.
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
                    self.trainer.close(cause)
                outcome = self._attempt.end(cause)
            except Exception as error:
                outcome = explained(error, self.channel)
        self.channel.send(outcome)
        return False

    def _train_until_ordinary_step(self, result: Result | None) -> bool:
        trainer = self.trainer
        if not self._has_started:
            self._has_started = True
            trainer.start()
        elif result is None:
            trainer.take_step()
        else:
            trainer.training_time.seconds += result.seconds
            trainer.after_stretch(result.batch, result.outputs, result.losses)
        while not trainer.is_finished:
            self.ahead = trainer.stretch_ahead()
            if self.ahead:
                return True
            trainer.take_step()
        return False
