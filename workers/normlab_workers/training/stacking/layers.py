"""One layer of each of K networks, as a single layer. Its input holds their channels side by side."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format

from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.stacking.tensors import VECTOR_VALUES, StackedTensors, view_of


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


class WideConvolution(WideLayer):
    """A weight's strides choose the layout. With one input channel, stacking loses that choice."""

    def __init__(self, layers: Sequence[nn.Module], stacked: StackedTensors) -> None:
        super().__init__(layers, stacked)
        self._layout = suggest_memory_format(layers[0].get_parameter("weight"))

    def forward(self, *inputs: Tensor) -> Tensor:
        y: Tensor = self._layer(inputs[0].contiguous(memory_format=self._layout))
        return y


class Shared(nn.Module):
    """A layer of vectors that is the same in every network, and takes each row alone."""

    def __init__(self, layers: Sequence[nn.Module], stacked: StackedTensors) -> None:
        super().__init__()
        self._layer, self._count = layers[0], len(layers)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self._layer(x.reshape(len(x) * self._count, -1))
        return y.reshape(len(x), -1)


class WideLinear(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], stacked: StackedTensors) -> None:
        super().__init__()
        rows = _rows(layers, stacked).values()
        self._tensors = [view_of(wide, Tensor.detach) for wide in rows]
        stacked.overwritten.update(rows)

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


def dense_parts(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """Copies, since the order of a kernel's sums may follow a view's strides and alignment."""
    return tuple(part.clone() for part in x.chunk(count, 1))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, count: int) -> tuple[Tensor, ...]:
        return dense_parts(x, count)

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
        return dense_parts(gradients[0], context.count)


class _BatchedLinear(torch.autograd.Function):
    """The same three products as `nn.Linear`'s. `bmm`'s own gradient would transpose one of them.

    It writes the parameters' gradients in place, which saves clearing them and adding to them.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor, biases: Tensor | None = None) -> Tensor:
        x = context.input = _runs_of(x, len(weights)).detach()
        context.weights, context.biases = weights, biases
        return _side_by_side(x.bmm(weights.mT) if biases is None else biases[:, None].baddbmm(x, weights.mT))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, biases = context.input, context.weights, context.biases
        gradient = _runs_of(gradients[0], len(x))
        if weights.requires_grad:
            torch.bmm(gradient.mT, x, out=weights.grad)
        if biases is not None and biases.requires_grad:
            torch.sum(gradient.contiguous(), 1, out=biases.grad)
        return _side_by_side(gradient.bmm(weights)) if context.needs_input_grad[0] else None, None, None


def by_run(x: Tensor, count: int) -> Tensor:
    return _runs_of(x, count).contiguous()


def _runs_of(x: Tensor, count: int) -> Tensor:
    """A view, if its rows are whole vectors. A product may round the others by where they lie in memory."""
    runs = torch.unflatten(x, 1, (count, -1)).transpose(0, 1)
    return runs.contiguous() if runs.shape[2] % VECTOR_VALUES else runs


def _side_by_side(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)
