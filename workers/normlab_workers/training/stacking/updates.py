"""One update for all of a stack's runs that are at the same step of the same optimizer, as seeds are."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter

from torch import Tensor

from normlab_workers.training.learner import Learner, clip_gradients
from normlab_workers.training.optimizers import Optimizer, Slot
from normlab_workers.training.stacking.tensors import VECTOR_VALUES, StackedTensors, view_of


class SharedUpdate:
    def __init__(self, learners: Sequence[Learner], first: int, stacked: StackedTensors) -> None:
        """`first` is the place of the first of them in the stack."""
        self.runs = range(first, first + len(learners))
        self._stacked, self._training = stacked, learners[0].training
        groups = {
            group: [
                joined
                for slots in zip(*(learner.optimizer.groups[group] for learner in learners), strict=True)
                for joined in self._joined(slots)
            ]
            for group in learners[0].optimizer.groups
        }
        self._optimizer = Optimizer(groups, self._training.optimizer)
        self._parameters = [
            [view_of(stacked.rows_of(each), itemgetter(run)) for each in learner.parameters]
            for run, learner in enumerate(learners, first)
            if self._training.clip_grad_norm is not None
        ]

    def apply(self, lr: float) -> None:
        for parameters in self._parameters:
            clip_gradients(parameters, self._training)
        self._optimizer.step(lr)

    def _joined(self, slots: Sequence[Slot]) -> Iterator[Slot]:
        # The fused optimizers round the values after a tensor's last whole vector in another way.
        if len(slots) > 1 and slots[0].parameter.numel() % VECTOR_VALUES:
            for run, slot in zip(self.runs, slots, strict=True):
                yield self._slot([slot], run)
        else:
            yield self._slot(slots, self.runs[0])

    def _slot(self, slots: Sequence[Slot], first: int) -> Slot:
        flat = partial(_flat_rows, first=first, count=len(slots))
        state = {name: self._state([slot.state[name] for slot in slots], first) for name in slots[0].state}
        return Slot(view_of(self._stacked.rows_of(slots[0].parameter), flat), state)

    def _state(self, tensors: Sequence[Tensor], first: int) -> Tensor:
        if tensors[0].dim():
            return _flat_rows(self._stacked.rows(tensors, first, "optimizer"), 0, len(tensors))
        steps = tensors[0].clone()
        self._stacked.pair(tensors, [steps] * len(tensors), first, "optimizer")
        return steps


def _flat_rows(wide: Tensor, first: int, count: int) -> Tensor:
    size = wide[0].numel()
    return wide.as_strided([count * size], [1], first * size)
