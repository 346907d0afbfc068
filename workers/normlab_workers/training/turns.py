"""A training loop is a generator. It offers each ordinary step, which a stack may take for it."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

from torch import Tensor

from normlab_workers.training.data.batches import Batch
from normlab_workers.training.learner import Learner

T = TypeVar("T")


class Offer(NamedTuple):
    learner: Learner
    step: int
    batch: Batch
    lr: float


class Stepped(NamedTuple):
    """The weights are updated, unless the loss is not finite."""

    outputs: Tensor
    loss: float
    seconds: float
    """This run's share of the time."""


Turns = Generator[Offer, Stepped | None, T]
"""A loop that is answered with None takes the step itself."""


def run_alone(turns: Turns[T]) -> T:
    try:
        while True:
            next(turns)
    except StopIteration as end:
        result: T = end.value
        return result
