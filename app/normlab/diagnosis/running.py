"""Running statistics that do not match the final network: they are stale, or they are noisy."""

import math
from typing import NamedTuple

from normlab.diagnosis import fixes, signals
from normlab.diagnosis.costs import Cost
from normlab.diagnosis.findings import Code, Finding, Patch
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.spec import Spec

_MEAN_ALARM = 0.4
_VARIANCE_ALARM = 0.3
_INITIAL_SHARE_ALARM = 0.5
# Off by a factor of two: worth a warning even where the accuracy happens to survive it.
_GROSS_VARIANCE_GAP = 0.7
_COST_WITH_ALARM = 0.015
_COST_WITHOUT_ALARM = 0.05
# A gap of up to this many times what chance gives is put down to chance.
_WITHIN_CHANCE = 2.0
_INFLATED = 1.2
_FEW_SAMPLES = 40
_TINY_BATCH = 8
_KERAS_LIKE = 0.9


class _Cause(NamedTuple):
    code: Code
    explanation: str
    advice: str
    fix: Patch


def wrong_running_statistics(spec: Spec, measured: Measurements) -> Finding | None:
    running, precise = measured.accuracy.running, measured.accuracy.precise
    learning = [layer for layer in measured.layers if not layer.frozen]
    if running is None or precise is None or not learning:
        return None
    layer = max(learning, key=_alarm_level)
    gap, cost = signals.running_gap(layer), Cost(running, precise, measured.val_samples)
    alarmed = _alarm_level(layer) > 1 or _rests_on_few_samples(layer, measured)
    matters = cost.exceeds(_COST_WITH_ALARM if alarmed else _COST_WITHOUT_ALARM) or (
        gap.variance > _GROSS_VARIANCE_GAP and cost.accuracy > -_COST_WITH_ALARM
    )
    if not (alarmed or matters):
        return None
    cause = _cause(spec, measured, layer, learning)
    recalibrate = " The recalibrated checkpoint has the true statistics." if cost.accuracy > 0 else ""
    return Finding(
        code=cause.code,
        severity=cost.severity if matters else "info",
        layer=layer.layer,
        message=(
            f"Eval mode normalizes with running statistics, and those of layer {layer.layer} are off: "
            f"the mean by {gap.mean:.2f} standard deviations, and the variance by a factor of "
            f"{math.exp(gap.variance):,.1f}. {cause.explanation} {cost.sentence('with the true statistics')} "
            f"{cause.advice}{recalibrate}"
        ),
        evidence={
            "mean_gap": gap.mean,
            "variance_gap": gap.variance,
            "initial_share": signals.initial_share(layer),
            "momentum": layer.averaging.momentum,
            "updates": layer.averaging.updates,
            "accuracy_cost": cost.accuracy,
        },
        fix=cause.fix or None,
    )


def _alarm_level(layer: LayerMeasurements) -> float:
    gap = signals.running_gap(layer)
    return max(gap.mean / _MEAN_ALARM, gap.variance / _VARIANCE_ALARM)


def _rests_on_few_samples(layer: LayerMeasurements, measured: Measurements) -> bool:
    return signals.samples_remembered(layer, measured.last_batch_size) < _FEW_SAMPLES


def has_own_cause(finding: Finding) -> bool:
    """Whether the layer's averaging would go wrong even with the best of batches."""
    share, momentum = finding.evidence.get("initial_share", 0), finding.evidence.get("momentum", 0)
    return share > _INITIAL_SHARE_ALARM or momentum > fixes.HIGHEST_MOMENTUM


def _cause(
    spec: Spec, measured: Measurements, layer: LayerMeasurements, learning: list[LayerMeasurements]
) -> _Cause:
    if signals.initial_share(layer) > _INITIAL_SHARE_ALARM:
        return _never_arrived(measured, layer, learning)
    if fixes.is_hasty(layer):
        return _short_memory(layer, learning)
    last = measured.last_batch_size
    chance = signals.chance_gap(layer, signals.samples_remembered(layer, last))
    by_chance = signals.running_gap(layer).total <= _WITHIN_CHANCE * chance.total
    if layer.dropouts and signals.variance_ratio(layer) > _INFLATED and not by_chance:
        return _dropout(layer, learning)
    # Its gradient jolts the weights too, so the gap may well be more than chance explains.
    if last and last <= min(_TINY_BATCH, layer.averaging.samples_per_update // 2):
        return _short_last_batch(last, layer)
    return _short_memory(layer, learning) if by_chance else _lagging(spec, layer, learning)


def _never_arrived(
    measured: Measurements, layer: LayerMeasurements, learning: list[LayerMeasurements]
) -> _Cause:
    averaging = layer.averaging
    fix = fixes.faster_averaging(learning) or fixes.more_steps(measured.steps)
    return _Cause(
        "stale_statistics",
        f"Each update moves them only {100 * averaging.momentum:.3g}% of the way to the data, so after "
        f"{averaging.updates:,} updates {signals.initial_share(layer):.0%} of the running variance is still "
        "its starting value.",
        "Raise the layer's momentum, or train for longer.",
        fix,
    )


def _short_memory(layer: LayerMeasurements, learning: list[LayerMeasurements]) -> _Cause:
    momentum = layer.averaging.momentum
    advice = "Lower the layer's momentum, so that they average over more samples."
    if _KERAS_LIKE <= momentum < 1:
        advice += (
            f" Did {momentum:g} come from Keras? There it weights the old value, which is called decay here, "
            f"and means a momentum of {1 - momentum:.3g}."
        )
    return _Cause(
        "noisy_statistics",
        f"With momentum {momentum:g} they remember only about the last "
        f"{signals.samples_remembered(layer):,.0f} samples, and take on whatever was unusual about those.",
        advice,
        fixes.slower_averaging(learning),
    )


def _short_last_batch(size: int, layer: LayerMeasurements) -> _Cause:
    return _Cause(
        "noisy_statistics",
        f"Each epoch ends on a batch of only {size}, which counts as much as a full one of "
        f"{layer.averaging.samples_per_update} and throws them off just before validation.",
        "Leave that batch out with drop_last: true.",
        {"training.drop_last": True},
    )


def _dropout(layer: LayerMeasurements, learning: list[LayerMeasurements]) -> _Cause:
    affected = [other for other in learning if signals.variance_ratio(other) > _INFLATED]
    return _Cause(
        "stale_statistics",
        "Dropout comes before this layer. It adds variance in training, which the running variance learns, "
        "and it is switched off in eval mode.",
        "Move the dropout after the last normalization layer, or remove it.",
        {place: 0.0 for other in affected for place in other.dropouts},
    )


def _lagging(spec: Spec, layer: LayerMeasurements, learning: list[LayerMeasurements]) -> _Cause:
    fix = fixes.faster_averaging(learning)
    remedies = ["raise the layer's momentum"] if fix else []
    if spec.training.schedule == "constant":
        fix["training.schedule"] = "cosine"
        remedies.append("let the learning rate fall to 0 with the cosine schedule")
    cropped = " They also describe randomly cropped images, which eval mode never sees."
    return _Cause(
        "stale_statistics",
        f"With momentum {layer.averaging.momentum:.3g} they are an average over earlier versions of the "
        f"network, and the weights have moved on since.{cropped if spec.training.random_crop else ''}",
        f"To let them catch up, {' and '.join(remedies) or 'train for longer or at a lower learning rate'}.",
        fix,
    )
