"""One layer of each of K networks, as a single layer. Its input holds their channels side by side."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.stacking.tensors import StackedTensors, view_of


class WideLayer(nn.Module):
    """A convolution or a norm with K times the channels."""

    def __init__(self, layers: Sequence[nn.Module], stacked: StackedTensors) -> None:
        super().__init__()
        self._layer = copy.deepcopy(layers[0]).train()
        for name in ("groups", "num_groups", "num_features"):
            if hasattr(self._layer, name):
                setattr(self._layer, name, getattr(self._layer, name) * len(layers))
        self._counters: list[tuple[Tensor, Tensor]] = []
        for name, wide in _rows(layers, stacked).items():
            if wide.dim() == 1:
                self._counters.append((wide, getattr(self._layer, name)))
            else:
                _install(self._layer, name, view_of(wide, lambda rows: rows.flatten(0, 1)))

    def forward(self, *inputs: Tensor) -> Tensor:
        """The layer counts this batch alone, since the runs may have seen different numbers of them."""
        for _, counter in self._counters:
            counter.zero_()
        y: Tensor = self._layer(*inputs)
        for of_each_run, counter in self._counters:
            of_each_run.add_(counter)
        return y


class WideLinear(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], stacked: StackedTensors) -> None:
        super().__init__()
        self._tensors = [view_of(wide, Tensor.detach) for wide in _rows(layers, stacked).values()]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _BatchedLinear.apply(x, *self._tensors)
        return y


class Apart(nn.Module):
    """Gives each layer its own channels, and its own run's random numbers."""

    def __init__(
        self, layers: Sequence[nn.Module], stacked: StackedTensors, streams: Sequence[RandomStream]
    ) -> None:
        super().__init__()
        self._layers = [copy.deepcopy(layer).train() for layer in layers]
        for name, wide in _rows(layers, stacked).items():
            for run, layer in enumerate(self._layers):
                _install(layer, name, view_of(wide, itemgetter(run)))
        self._streams, self._draws = (
            streams,
            any(isinstance(each, nn.Dropout) for each in layers[0].modules()),
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for layer, stream, part in zip(self._layers, self._streams, split(x, len(self._layers)), strict=True):
            with stream if self._draws else nullcontext():
                outputs.append(layer(part))
        y: Tensor = _Join.apply(*outputs)
        return y


def _rows(layers: Sequence[nn.Module], stacked: StackedTensors) -> dict[str, Tensor]:
    states = [layer.state_dict(keep_vars=True) for layer in layers]
    return {key: stacked.rows([state[key] for state in states]) for key in states[0]}


def _install(root: nn.Module, key: str, view: Tensor) -> None:
    path, _, name = key.rpartition(".")
    layer = root.get_submodule(path)
    is_frozen = isinstance(getattr(layer, name), nn.Parameter) and not view.requires_grad
    setattr(layer, name, nn.Parameter(view, requires_grad=False) if is_frozen else view)


def split(x: Tensor, count: int) -> tuple[Tensor, ...]:
    parts: tuple[Tensor, ...] = _Split.apply(x, count)
    return parts


def _dense_parts(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """Copies, since the order of a kernel's sums may follow a view's strides and alignment."""
    return tuple(part.clone() for part in x.chunk(count, 1))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, count: int) -> tuple[Tensor, ...]:
        return _dense_parts(x, count)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch.cat(gradients, 1), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parts: Tensor) -> Tensor:
        context.count = len(parts)
        return torch.cat(parts, 1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return _dense_parts(gradients[0], context.count)


class _BatchedLinear(torch.autograd.Function):
    """The same three products as `nn.Linear`'s. `bmm`'s own gradient would transpose one of them."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        x = by_run(x, len(weights))
        context.save_for_backward(x, weights)
        return _side_by_side(x.bmm(weights.mT) if biases is None else biases[:, None].baddbmm(x, weights.mT))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = context.saved_tensors
        gradient, (of_input, _, *of_biases) = by_run(gradients[0], len(x)), context.needs_input_grad
        return (
            _side_by_side(gradient.bmm(weights)) if of_input else None,
            gradient.mT.bmm(x),
            gradient.sum(1) if any(of_biases) else None,
        )


def by_run(x: Tensor, count: int) -> Tensor:
    return torch.unflatten(x, 1, (count, -1)).transpose(0, 1).contiguous()


def _side_by_side(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)
