"""What the rules conclude: a cause, and remedies that name neither a spec's fields nor a user's code."""

import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from normlab.diagnosis.findings import Code, Patch, Severity
from normlab.diagnosis.measurements import LayerMeasurements, Trial

Action = Literal[
    "recalibrate",
    "raise_momentum",
    "lower_momentum",
    "catch_up",
    "drop_last_batch",
    "remove_dropout",
    "shuffle",
    "enlarge_batches",
    "normalize_each_sample",
    "track_variance",
    "restart_variance",
    "revive_channels",
    "lower_learning_rate",
    "match_splits",
    "guard_against_overflow",
    "unshare_layer",
    "obey_eval_mode",
    "keep_statistics",
    "help_it_learn",
]

STATISTICS: frozenset[Code] = frozenset({"stale_statistics", "noisy_statistics"})
HIGHEST_MOMENTUM = 0.5
_MOST_NAMES = 4
_BATCH_MOMENTUM = 0.1
_ONLINE_MOMENTUM = 0.01
_KERAS_LIKE = 0.9
# The starting value may remain as this share of the true variance.
_FORGOTTEN = 0.02
_SAMPLES_TO_REMEMBER = 500


@dataclass(frozen=True)
class Remedy:
    action: Action
    layers: Sequence[LayerMeasurements] = ()
    """Those that it applies to, with the one that shows the fault most in front."""


@dataclass(frozen=True)
class Advice:
    """A remedy in the terms of whoever trained the model."""

    words: str
    fix: Patch = field(default_factory=dict)


@dataclass(frozen=True)
class Cause:
    code: Code
    severity: Severity
    layer: str | None
    explanation: str
    evidence: dict[str, float]
    remedies: Sequence[Remedy | Advice]
    """A `Remedy` is worded apart for a spec and for a user's code, and an `Advice` suits both."""
    cure: Trial | None = None
    """The trial that undid it without training, if there was one."""
    echoes: Set[Code] = frozenset()
    """The later findings that merely follow from it."""


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _MOST_NAMES} more" if len(distinct) > _MOST_NAMES else ""
    return ", ".join(distinct[:_MOST_NAMES]) + more


def layers_named(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return f"layers {listed(distinct)}" if distinct[1:] else named(distinct[0])


def named(module: str) -> str:
    return f"layer {module}" if module else "the model's own forward method"


def is_hasty(layer: LayerMeasurements) -> bool:
    """Whether the latest update outweighs all earlier ones."""
    return layer.averaging.momentum > HIGHEST_MOMENTUM


def has_high_momentum(layer: LayerMeasurements) -> bool:
    return layer.averaging.momentum > _usual_momentum(layer)


def has_low_momentum(layer: LayerMeasurements) -> bool:
    return layer.averaging.momentum < _usual_momentum(layer)


def looks_like_keras(layer: LayerMeasurements) -> bool:
    return _KERAS_LIKE <= layer.averaging.momentum < 1


def higher_momenta(layers: Iterable[LayerMeasurements]) -> dict[str, float]:
    """By place, for those layers that need one."""
    wanted = [(layer, max(_usual_momentum(layer), _momentum_to_forget(layer))) for layer in layers]
    return _by_place((layer, momentum) for layer, momentum in wanted if momentum > layer.averaging.momentum)


def lower_momenta(layers: Iterable[LayerMeasurements]) -> dict[str, float]:
    wanted = [(layer, max(_steady_momentum(layer), _momentum_to_forget(layer))) for layer in layers]
    return _by_place((layer, momentum) for layer, momentum in wanted if momentum < layer.averaging.momentum)


def _by_place(wanted: Iterable[tuple[LayerMeasurements, float]]) -> dict[str, float]:
    """Layers that share a place get the highest momentum that any of them needs."""
    return {layer.place: momentum for layer, momentum in sorted(wanted, key=lambda pair: pair[1])}


def _usual_momentum(layer: LayerMeasurements) -> float:
    return _ONLINE_MOMENTUM if layer.batch_size is None else _BATCH_MOMENTUM


def _steady_momentum(layer: LayerMeasurements) -> float:
    remembering = 2 * layer.averaging.samples_per_update / _SAMPLES_TO_REMEMBER
    return min(_usual_momentum(layer), _rounded_up(max(remembering, _ONLINE_MOMENTUM)))


def _momentum_to_forget(layer: LayerMeasurements) -> float:
    """The lowest that leaves next to nothing of the starting values by the end of training."""
    variance = median(layer.true_var) + layer.eps
    left = _FORGOTTEN * (variance if 0 < variance < 1 else 1)
    return min(_rounded_up(-math.expm1(math.log(left) / max(layer.averaging.updates, 1))), HIGHEST_MOMENTUM)


def _rounded_up(value: float) -> float:
    """To one significant digit."""
    unit = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(round(value / unit, 6)) * unit:.1g}")


def renorm_helps(layers: Iterable[LayerMeasurements]) -> bool:
    """It did where a layer had two values for each channel, and not with four: see docs/eval-mode.md."""
    return any(layer.batch_size == 2 and layer.positions == 1 for layer in layers)
