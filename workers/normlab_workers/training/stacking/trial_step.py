"""Finds the parts that can be widened without changing a bit, by trying them on copies of the networks.

A kernel is chosen by shapes and not by values, so random weights stand for all that training will bring.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

import torch
from torch import Tensor, nn

from normlab_workers.models.network import INPUT_KEY, OUTPUT_KEY
from normlab_workers.runtime.precision import training_precision
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.stacking.network import Loss, StackedNetwork, by_step, widenable_parts
from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.stacking.tensors import view_of

# Two orders of one sum often agree by chance, but not in this many passes.
FEWEST_PASSES, FEWEST_ROUNDS = 24, 2
# A GPU does not repeat its own bits, and rounds convolutions to TF32.
GPU_TOLERANCE = 0.01

Passes = Iterable[tuple[Tensor, Tensor]]
"""Each network's outputs and loss. Its gradients and running values are in its own tensors."""


def parts_to_widen(
    models: Sequence[nn.Module], loss: Loss, batches: Sequence[Batch]
) -> frozenset[str] | None:
    """None if these networks cannot be stacked at all."""
    trial, candidates = _TrialStep(models, loss, batches), widenable_parts(models[0])
    if trial.agrees(frozenset(candidates)):
        return frozenset(candidates)
    wide: frozenset[str] = frozenset()
    for name in candidates:
        if trial.agrees(wide | {name}):
            wide |= {name}
    return wide if wide or trial.agrees(wide) else None


class _TrialStep:
    def __init__(self, models: Sequence[nn.Module], loss: Loss, batches: Sequence[Batch]) -> None:
        self._models = [copy.deepcopy(model).train() for model in models]
        self._loss, self._batches, self._device = loss, batches, batches[0].inputs.device
        self._streams = [RandomStream(self._device) for _ in models]
        self._rounds = max(math.ceil(FEWEST_PASSES / len(models)), FEWEST_ROUNDS)
        self._expected = functools.cache(functools.partial(self._results, self._in_turn))

    def agrees(self, wide: frozenset[str]) -> bool:
        network = StackedNetwork(self._models, self._loss, self._streams, wide)
        return all(
            _are_alike(self._results(lambda: self._together(network), number), self._expected(number))
            for number in range(self._rounds + 1)
        )

    def _in_turn(self) -> Passes:
        for model, stream, batch in zip(self._models, self._streams, self._batches, strict=True):
            with stream, training_precision(self._device):
                loss = self._loss(outputs := model(batch.inputs), batch.targets)
                loss.backward()
            yield outputs, loss

    def _together(self, network: StackedNetwork) -> Passes:
        for run in range(len(self._models)):
            network.stacked.take(run)
        outputs, losses = network.differentiate(*(each[0] for each in by_step(self._batches, 1)))
        for run, model in enumerate(self._models):
            network.stacked.give_back(run, "model")
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.grad = view_of(network.stacked.rows_of(parameter), itemgetter(run)).grad
            yield outputs[run], losses[run]

    def _results(self, passes: Callable[[], Passes], round_number: int) -> Tensor:
        """A row for each network. In the last round the first has diverged, which must harm no other."""
        diverged = int(round_number == self._rounds)
        for index, (model, stream) in enumerate(zip(self._models, self._streams, strict=True)):
            with stream as generator:
                generator.manual_seed(round_number * len(self._models) + index)
                _randomize(model, math.nan if index < diverged else 1.0)
        rows = [_flattened(model, *each) for model, each in zip(self._models, passes(), strict=True)]
        return torch.stack(rows[diverged:])


@torch.no_grad()
def _randomize(model: nn.Module, scale: float) -> None:
    for parameter in model.parameters():
        parameter.grad = None
        bound = math.sqrt(3 * len(parameter) / parameter.numel())
        parameter.uniform_(-bound, bound).mul_(scale)
    for buffer in _running_values(model):
        buffer.copy_(1 + torch.rand(buffer.shape, device=buffer.device))


@torch.no_grad()
def _flattened(model: nn.Module, outputs: Tensor, loss: Tensor) -> Tensor:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat([tensor.flatten() for tensor in (outputs, loss, *gradients, *_running_values(model))])


def _running_values(model: nn.Module) -> list[Tensor]:
    """A buffer that is not in the state dict is a constant, such as an index."""
    stored = {name for name in model.state_dict() if not name.startswith((INPUT_KEY, OUTPUT_KEY))}
    return [buffer for name, buffer in model.named_buffers() if name in stored]


def _are_alike(results: Tensor, expected: Tensor) -> bool:
    if expected.device.type == "cpu":
        return torch.equal(results, expected)
    return bool(torch.dist(results, expected) <= GPU_TOLERANCE * expected.square().sum().sqrt())
