"""Patches that several findings share. Each sets a field where the spec holds it, and may come out empty."""

import math
from collections.abc import Iterable
from statistics import median

from pydantic import JsonValue

from normlab.diagnosis.findings import Patch
from normlab.diagnosis.measurements import LayerMeasurements
from normlab.spec import Spec

_BATCH_MOMENTUM = 0.1
_ONLINE_MOMENTUM = 0.01
HIGHEST_MOMENTUM = 0.5
# The starting value may remain as this share of the true variance.
_FORGOTTEN = 0.02
_SAMPLES_TO_REMEMBER = 500
_USUAL_LEARNING_RATE = {"sgd": 0.05, "adamw": 0.001}


def on_layers(layers: Iterable[LayerMeasurements], field: str, value: JsonValue) -> Patch:
    return {f"{layer.place}.{field}": value for layer in layers}


def is_hasty(layer: LayerMeasurements) -> bool:
    """Whether the latest update outweighs all earlier ones."""
    return layer.averaging.momentum > HIGHEST_MOMENTUM


def faster_averaging(layers: Iterable[LayerMeasurements]) -> Patch:
    wanted = [(layer, max(_usual_momentum(layer), _momentum_to_forget(layer))) for layer in layers]
    return _momenta((layer, momentum) for layer, momentum in wanted if momentum > layer.averaging.momentum)


def slower_averaging(layers: Iterable[LayerMeasurements]) -> Patch:
    wanted = [(layer, max(_steady_momentum(layer), _momentum_to_forget(layer))) for layer in layers]
    return _momenta((layer, momentum) for layer, momentum in wanted if momentum < layer.averaging.momentum)


def more_steps(steps: int) -> Patch:
    return {"training.steps": max(4 * steps, 100)}


def lower_learning_rate(spec: Spec) -> Patch:
    return learning_rate(spec, min(spec.training.peak_lr / 10, usual_learning_rate(spec)))


def learning_rate(spec: Spec, peak: float) -> Patch:
    """The `lr` that gives this peak at the run's batch size."""
    training = spec.training
    base = training.optimizer.base_batch_size or training.batch_size
    return {"training.optimizer.lr": float(f"{peak * base / training.batch_size:.3g}")}


def usual_learning_rate(spec: Spec) -> float:
    return _USUAL_LEARNING_RATE[spec.training.optimizer.type]


def _momenta(wanted: Iterable[tuple[LayerMeasurements, float]]) -> Patch:
    """Layers that share a place in the spec get the highest momentum that any of them needs."""
    return {
        f"{layer.place}.momentum": momentum for layer, momentum in sorted(wanted, key=lambda pair: pair[1])
    }


def _usual_momentum(layer: LayerMeasurements) -> float:
    return _ONLINE_MOMENTUM if layer.batch_size is None else _BATCH_MOMENTUM


def _steady_momentum(layer: LayerMeasurements) -> float:
    remembering = 2 * layer.averaging.samples_per_update / _SAMPLES_TO_REMEMBER
    return min(_usual_momentum(layer), _rounded_up(max(remembering, _ONLINE_MOMENTUM)))


def _momentum_to_forget(layer: LayerMeasurements) -> float:
    """The lowest that leaves next to nothing of the starting values by the end of the run."""
    variance = median(layer.true_var) + layer.eps
    left = _FORGOTTEN * (variance if 0 < variance < 1 else 1)
    return min(_rounded_up(-math.expm1(math.log(left) / max(layer.averaging.updates, 1))), HIGHEST_MOMENTUM)


def _rounded_up(value: float) -> float:
    """To one significant digit."""
    unit = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(round(value / unit, 6)) * unit:.1g}")
