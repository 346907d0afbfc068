"""Validation data that does not look like the training data."""

import math

from normlab.diagnosis import signals
from normlab.diagnosis.costs import Cost
from normlab.diagnosis.findings import Finding
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.spec import Spec

_MEAN_ALARM = 0.25
_VARIANCE_ALARM = 0.4
_BEYOND_CHANCE = 3.0
_COST_OF_NOTE = 0.02
_GROSS_LEVEL = 2.5


def validation_shift(spec: Spec, measured: Measurements) -> Finding | None:
    precise, adapted = measured.accuracy.precise, measured.adapted_accuracy
    if precise is None or adapted is None or not measured.layers:
        return None
    samples = 1 / (1 / measured.val_samples + 1 / measured.train_samples)
    # Data enters at the front, so the first layer to see a shift is where to look.
    layer = next((layer for layer in measured.layers if _alarm_level(layer, samples) > 1), None)
    if layer is None:
        return None
    gap, cost = signals.validation_gap(layer), Cost(precise, adapted, measured.val_samples)
    matters = cost.exceeds(_COST_OF_NOTE) or _alarm_level(layer, samples) > _GROSS_LEVEL
    return Finding(
        code="validation_shift",
        severity=cost.severity if matters else "info",
        layer=layer.layer,
        message=(
            f"The validation data differs from the training data. At layer {layer.layer} its mean lies "
            f"{gap.mean:.2f} standard deviations away, and its variance is off by a factor of "
            f"{math.exp(gap.variance):.3g}. Train mode hides this, since each batch is normalized by itself. "
            f"The model scores {precise:.1%} with the training data's statistics, and {adapted:.1%} with the "
            f"validation data's own; on the training data it scores {measured.train_accuracy:.1%}. "
            "No setting mends this. Check that both splits were prepared in the same way (units, brightness, "
            "source), or add data like the validation data to the training data."
        ),
        evidence={
            "mean_gap": gap.mean,
            "variance_gap": gap.variance,
            "adapted_accuracy": adapted,
            "accuracy_cost": cost.accuracy,
        },
        fix=None,
    )


def _alarm_level(layer: LayerMeasurements, samples: float) -> float:
    """Small splits differ by chance, so they must differ by more."""
    gap, chance = signals.validation_gap(layer), signals.chance_gap(layer, samples)
    return max(
        gap.mean / max(_MEAN_ALARM, _BEYOND_CHANCE * chance.mean),
        gap.variance / max(_VARIANCE_ALARM, _BEYOND_CHANCE * chance.variance),
    )
