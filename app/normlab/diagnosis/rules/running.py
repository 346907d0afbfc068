"""Running statistics that do not match the final network: they are stale, or they are noisy."""

import math
from typing import NamedTuple

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, Cost, cost_of
from normlab.diagnosis.findings import Code
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.diagnosis.rules.remedies import (
    HIGHEST_MOMENTUM,
    Cause,
    Remedy,
    has_high_momentum,
    has_low_momentum,
    is_hasty,
)
from normlab.text import counted

_INITIAL_SHARE_ALARM = 0.5
# Off by a factor of two: worth a warning, unless the scores rule a cost out.
_GROSS_VARIANCE_GAP = 0.7
# Where it is not known what chance explains, and the statistics look sound.
_UNMISTAKABLE_COST = 0.05
# A gap of up to this many times what chance gives is put down to chance.
_WITHIN_CHANCE = 2.0
# Below this, the figures would print as next to no gap at all.
_SLIGHT_GAP = 0.05
_INFLATED, _DOUBLED = 1.2, 1.8
_FEW_SAMPLES = 40
_SHORT_BATCH = 8
# Weights that still move leave the statistics a few points behind, even at the usual momentum.
_ORDINARY_LAG = 0.05


class _Reason(NamedTuple):
    code: Code
    explanation: str
    remedy: Remedy | None
    is_ordinary: bool = False
    """Whether it came about at the usual momentum, so that no setting is at fault."""


def gains_by_recalibrating(measured: Measurements) -> bool:
    cost = cost_of(measured, "running", "precise")
    return cost is not None and cost.exceeds(NOTABLE)


def wrong_running_statistics(measured: Measurements) -> Cause | None:
    cost = cost_of(measured, "running", "precise")
    learning = [layer for layer in measured.layers if not layer.frozen]
    if cost is None or not learning:
        return None
    layer = max(learning, key=signals.alarm_level)
    gap = signals.running_gap(layer)
    alarmed = signals.alarm_level(layer) > 1 or _rests_on_few_samples(layer, measured)
    matters = cost.exceeds(NOTABLE if alarmed or cost.chance is not None else _UNMISTAKABLE_COST) or (
        gap.variance > _GROSS_VARIANCE_GAP and cost.may_reach(NOTABLE)
    )
    if not matters and (hampered := _hampered_by_dropout(measured, learning, cost)):
        return hampered
    if not (alarmed or matters):
        return None
    reason = _reason(measured, [layer, *(other for other in learning if other is not layer)])
    # The service recommends the recalibrated checkpoint of such a run, so its user has nothing to do.
    if measured.was_watched and reason.is_ordinary and cost.chance is not None:
        matters = cost.exceeds(_ORDINARY_LAG)
    return Cause(
        reason.code,
        cost.severity if matters else "info",
        layer.layer,
        f"Eval mode normalizes with running statistics, and those of layer {layer.layer} are "
        f"{_how_far_off(gap)}. {reason.explanation} {cost.sentence('with the true statistics')}"
        f"{_whereabouts(cost)}",
        {
            "mean_gap": gap.mean,
            "variance_gap": gap.variance,
            "initial_share": signals.initial_share(layer),
            "momentum": layer.averaging.momentum,
            "updates": layer.averaging.updates,
            **cost.evidence,
        },
        list(filter(None, [reason.remedy, Remedy("recalibrate") if cost.gain > 0 else None])),
        cure="precise",
    )


def _hampered_by_dropout(measured: Measurements, layers: list[LayerMeasurements], cost: Cost) -> Cause | None:
    """Heavy dropout before a norm also hampers learning, which fresh statistics do not undo."""
    doubled = [layer for layer in layers if layer.dropouts and signals.variance_ratio(layer) > _DOUBLED]
    if not doubled or signals.train_accuracy(measured) is None or signals.fits_training_data(measured):
        return None
    layer = max(doubled, key=signals.variance_ratio)
    reason = _dropout(layers)
    return Cause(
        reason.code,
        "warning",
        layer.layer,
        f"The running variance of layer {layer.layer} is {signals.variance_ratio(layer):,.1f} times the true "
        f"one. {reason.explanation} The model scores {measured.show('running')} as it is, and "
        f"{measured.show('precise')} with the true statistics. Even on its training data it reaches only "
        f"{measured.show('train')}, so the noise has probably hampered its weights too. Only training "
        "again shows by how much.",
        {"variance_gap": signals.running_gap(layer).variance, **cost.evidence},
        [Remedy("remove_dropout", [layer for layer in layers if layer.dropouts])],
        cure="precise",
    )


def has_own_cause(cause: Cause) -> bool:
    """Whether the layer's averaging would go wrong even with the best of batches."""
    share, momentum = cause.evidence.get("initial_share", 0), cause.evidence.get("momentum", 0)
    return share > _INITIAL_SHARE_ALARM or momentum > HIGHEST_MOMENTUM


def _rests_on_few_samples(layer: LayerMeasurements, measured: Measurements) -> bool:
    return signals.samples_remembered(layer, measured.last_batch_size) < _FEW_SAMPLES


def _how_far_off(gap: signals.Gap) -> str:
    if max(gap) < _SLIGHT_GAP:
        return "only slightly off"
    return (
        f"off: the mean by {gap.mean:.2f} standard deviations, and the variance by a factor of "
        f"{math.exp(gap.variance):,.1f}"
    )


def _whereabouts(cost: Cost) -> str:
    measured = cost.measured
    if not measured.culprits or not 0 < cost.gain < math.inf:
        return ""
    names, share = ", ".join(measured.culprits), Cost(measured, "running", "culprits").gain / cost.gain
    if share < 0.5:
        return (
            f" The loss is spread over the network: the {len(measured.culprits)} worst layers explain little."
        )
    which = f"layer {names} alone" if len(measured.culprits) == 1 else f"just the layers {names}"
    return f" Recalibrating {which}, of {len(measured.layers)}, wins back {min(share, 1):.0%} of that."


def _reason(measured: Measurements, layers: list[LayerMeasurements]) -> _Reason:
    """Why the first of these layers is off."""
    layer, last = layers[0], measured.last_batch_size
    if signals.initial_share(layer) > _INITIAL_SHARE_ALARM:
        return _never_arrived(layers)
    if is_hasty(layer):
        return _short_memory(layers)
    chance = signals.chance_gap(layer, signals.samples_remembered(layer, last))
    by_chance = signals.running_gap(layer).total <= _WITHIN_CHANCE * chance.total
    if not by_chance and _is_inflated_by_dropout(layer):
        return _dropout(layers)
    # Its gradient jolts the weights too, so the gap may well be more than chance explains.
    if last and last <= min(_SHORT_BATCH, layer.averaging.samples_per_update // 2):
        return _short_last_batch(last, layer)
    return _short_memory(layers) if by_chance else _lagging(measured, layers)


def _is_inflated_by_dropout(layer: LayerMeasurements) -> bool:
    return bool(layer.dropouts) and signals.variance_ratio(layer) > _INFLATED


def _never_arrived(layers: list[LayerMeasurements]) -> _Reason:
    averaging = layers[0].averaging
    if not averaging.updates:
        explanation = (
            "They have never been updated, as happens when weights are averaged or copied without the "
            "buffers, or when a model trains in eval mode."
        )
        return _Reason("stale_statistics", explanation, Remedy("catch_up", layers))
    return _Reason(
        "stale_statistics",
        f"Each update moves them only {100 * averaging.momentum:.3g}% of the way to the data, so after "
        f"{counted(averaging.updates, 'update')} {signals.initial_share(layers[0]):.0%} of the running "
        "variance is still its starting value.",
        Remedy("raise_momentum", layers),
    )


def _short_memory(layers: list[LayerMeasurements]) -> _Reason:
    return _Reason(
        "noisy_statistics",
        f"With momentum {layers[0].averaging.momentum:g} they remember only about the last "
        f"{signals.samples_remembered(layers[0]):,.0f} samples, and take on what was unusual about those.",
        # Below the usual momentum, statistics would lag behind the weights instead.
        Remedy("lower_momentum", layers) if has_high_momentum(layers[0]) else None,
        is_ordinary=not has_high_momentum(layers[0]),
    )


def _short_last_batch(size: int, layer: LayerMeasurements) -> _Reason:
    return _Reason(
        "noisy_statistics",
        f"Each epoch ends on a batch of only {size}, which counts as much as a full one of "
        f"{layer.averaging.samples_per_update} and throws them off just before validation.",
        Remedy("drop_last_batch"),
    )


def _dropout(layers: list[LayerMeasurements]) -> _Reason:
    return _Reason(
        "stale_statistics",
        "Dropout comes before this layer. It adds variance in training, which the running variance learns, "
        "and it is switched off in eval mode.",
        Remedy("remove_dropout", [layer for layer in layers if layer.dropouts]),
    )


def _lagging(measured: Measurements, layers: list[LayerMeasurements]) -> _Reason:
    explanation = (
        f"With momentum {layers[0].averaging.momentum:.3g} they are an average over earlier versions of the "
        "network, and the weights have moved on since."
        if measured.was_watched
        else "They describe other weights or other data: those before a brief fine-tuning, those of the "
        "network that this one was averaged or copied from, or weights that were still moving fast."
    )
    is_ordinary = not has_low_momentum(layers[0])
    return _Reason("stale_statistics", explanation, Remedy("catch_up", layers), is_ordinary)


RULES = [wrong_running_statistics]
