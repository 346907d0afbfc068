"""The history of each normalization layer through training."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from normlab.records import LayerStatistics
from normlab.spec import NetworkPlan
from normlab_kernels import L2Norm, NormalizeScale
from normlab_kernels.functional import channel_moments
from normlab_workers.training.probes.layers import NormLayer, norm_layers
from normlab_workers.training.probes.observing import (
    StatefulNorm,
    has_running_statistics,
    shadow_of,
    use_batch_statistics,
    watching_inputs,
)

_RECORDED_STEPS = 50
_PER_CHANNEL = ("running_mean", "running_var", "weight", "bias")
_GAPS = ("batch_mean_gap", "batch_variance_gap")
_INPUT_NORMS = ("input_norm_min", "input_norm_median", "input_norm_max")
_NOT_WATCHING = nullcontext()


class Recorder:
    """Records step 0, the last step and about 50 between. It keeps nothing from one of them to the next."""

    def __init__(self, model: nn.Module, plan: NetworkPlan, total_steps: int) -> None:
        self._model = model
        self._layers = norm_layers(plan)
        self._total_steps = total_steps
        self._observed: dict[str, Tensor] = {}

    def is_due(self, step: int) -> bool:
        """True for the steps, counted from 1, that end a fiftieth of the run."""
        passed, passed_before = (s * _RECORDED_STEPS // self._total_steps for s in (step, step - 1))
        return passed > passed_before and bool(self._layers)

    def watching(self, step: int) -> AbstractContextManager[None]:
        """To put around a step's forward pass."""
        return self._watching(self._model) if self.is_due(step) else _NOT_WATCHING

    @torch.no_grad()
    def initial(self, inputs: Tensor) -> list[LayerStatistics]:
        """Step 0, for which a copy of the network takes the batch."""
        if self._layers:
            shadow = shadow_of(self._model)
            use_batch_statistics(shadow, {})
            with self._watching(shadow):
                shadow(inputs)
        return self.snapshot()

    @torch.no_grad()
    def snapshot(self) -> list[LayerStatistics]:
        """Each layer as it is now, with what was seen of its input since the last snapshot."""
        return [
            LayerStatistics(
                layer=layer.name, type=layer.type, channels=layer.channels, series=self._row(layer)
            )
            for layer in self._layers
        ]

    def _watching(self, model: nn.Module) -> AbstractContextManager[None]:
        observers = {
            layer.name: partial(self._observe, layer.name, model.get_submodule(layer.name))
            for layer in self._layers
        }
        return watching_inputs(model, observers)

    def _observe(self, name: str, module: nn.Module, x: Tensor) -> None:
        if not len(x):
            return
        if isinstance(module, L2Norm | NormalizeScale):
            self._observed[name] = _input_norms(module, x)
        elif has_running_statistics(module):
            self._observed[name] = _gaps(module, x)

    def _row(self, layer: NormLayer) -> dict[str, list[float]]:
        module = self._model.get_submodule(layer.name)
        tensors = {name: getattr(module, name, None) for name in _PER_CHANNEL}
        row = {
            name: _per_channel(tensor, module, layer).tolist()
            for name, tensor in tensors.items()
            if tensor is not None
        }
        names = _input_series(module)
        observed = self._observed.pop(layer.name, None)
        values = [math.nan] * len(names) if observed is None else observed.tolist()
        return row | {name: [value] for name, value in zip(names, values, strict=True)}


def _input_series(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, L2Norm | NormalizeScale):
        return _INPUT_NORMS
    return _GAPS if has_running_statistics(module) else ()


def _per_channel(tensor: Tensor, module: nn.Module, layer: NormLayer) -> Tensor:
    """A weight for each position is averaged over the positions."""
    if tensor.shape == (layer.channels,) and getattr(module, "size", None) is None:
        return tensor
    return tensor.broadcast_to(1, *layer.input_shape).reshape(layer.channels, -1).mean(1)


def _gaps(module: StatefulNorm, x: Tensor) -> Tensor:
    """How far the batch's statistics lie from the running ones. A single value has no variance."""
    count, mean, squares = channel_moments(x)
    variance = squares / (count - 1)
    running_var = module.get_buffer("running_var") + module.eps
    mean_gap = (mean - module.get_buffer("running_mean")).abs() / running_var.sqrt()
    variance_gap = (running_var / (variance + module.eps)).log().abs()
    return torch.stack([mean_gap, variance_gap]).mean(1).float()


def _input_norms(module: L2Norm | NormalizeScale, x: Tensor) -> Tensor:
    p, whole_sample = getattr(module, "p", 2), getattr(module, "across_spatial", True)
    dimensions = tuple(range(1, x.dim())) if whole_sample else (1,)
    norms = torch.linalg.vector_norm(x.float() if p <= 2 else x.double(), p, dimensions)
    return torch.stack([norms.min(), norms.median(), norms.max()])
