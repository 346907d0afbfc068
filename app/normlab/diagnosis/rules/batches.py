"""Batches whose statistics do not stand for the data: they are too small, or not drawn at random."""

import math
from statistics import median_high

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, Cost, cost_of
from normlab.diagnosis.findings import Severity
from normlab.diagnosis.measurements import Code, LayerMeasurements, Measurements
from normlab.diagnosis.rules.remedies import STATISTICS, Cause, Remedy

DISPERSION_ALARM = 3.0
_FAILED_TO_LEARN = 0.6

_JITTER_OF_NOTE = 0.3
_JITTER_ALARM = 0.4
_GRAVE_JITTER = 0.6
_COST_OF_NOTE = 0.03
# An image's many positions steady a tiny batch, but not enough where the network then fails to fit its data.
TINY_BATCH = 4
_TINY_BATCH_JITTER = 0.15

_ECHOES: frozenset[Code] = STATISTICS | {
    "batch_too_small",
    "dead_channels",
    "degenerate_norm",
    "did_not_learn",
}


def batches_not_shuffled(measured: Measurements) -> Cause | None:
    order = measured.order
    if order is None or not max(order.class_dispersion, order.dispersion) > DISPERSION_ALARM:
        return None
    layer = measured.layers[0].layer
    if order.class_dispersion > DISPERSION_ALARM:
        cause, differing, dispersion = "by class", "their mix of classes", order.class_dispersion
    else:
        cause, differing, dispersion = "perhaps by source", "their mean", order.dispersion
    severity, outcome, is_curable = _outcome_of_order(measured)
    return Cause(
        "batches_not_shuffled",
        severity,
        layer,
        f"The training data arrives sorted, {cause}: runs of {order.window} consecutive samples vary in "
        f"{differing} at least {int(dispersion):,} times as much as random ones would. Layer {layer} "
        "removes what a batch has in common, which here is what the network should learn, and its "
        f"running statistics describe only the last few batches. {outcome}",
        order.model_dump(),
        [Remedy("shuffle")],
        cure="one_kind" if is_curable else "precise",
        echoes=_ECHOES,
    )


def _outcome_of_order(measured: Measurements) -> tuple[Severity, str, bool]:
    """How grave it is, why, and whether the statistics of one kind of batch cure it."""
    one_kind = cost_of(measured, "precise", "one_kind")
    if one_kind and one_kind.exceeds(NOTABLE):
        cost = Cost(measured, "running", "one_kind")
        outcome = cost.sentence("with the statistics of just the kind of batch that suits this data")
        return (
            cost.severity if cost.exceeds(NOTABLE) else "info",
            f"The batches are of two kinds. {outcome}",
            True,
        )

    failed = (signals.train_accuracy(measured) or 0) < _FAILED_TO_LEARN
    in_the_weights = "The damage is in the weights, so only training again shows what it cost."
    reading = cost_of(measured, "train", "train_batch")
    if reading and reading.exceeds(NOTABLE):
        scores = reading.sentence("in its own training batches", "with the true statistics")
        return reading.severity, f"The network has learnt to read its batch. {scores} {in_the_weights}", False
    if reading and signals.fits_training_data(measured):
        scores = f"The model scores {measured.show('train')} on its training data with the true statistics"
        return (
            "info",
            f"{scores}, and no better in these batches, so the order seems to have done no harm.",
            False,
        )
    scores = f"The model scores {measured.show('running')}."
    return "error" if failed else "warning", f"{scores} {in_the_weights}", False


def relies_on_own_statistics(measured: Measurements) -> Cause | None:
    """Trained on one sample at a time, a batch norm has been an instance norm."""
    cost = cost_of(measured, "precise", "per_sample")
    tiny = [layer for layer in _batch_norms(measured) if (layer.batch_size or math.inf) <= TINY_BATCH]
    if not (tiny and cost and cost.exceeds(NOTABLE)):
        return None
    # Each sample's own statistics hide a shift of the validation data too.
    beyond_shift = cost_of(measured, "adapted", "per_sample")
    if beyond_shift and not beyond_shift.exceeds(NOTABLE):
        return None
    layer, whole = max(tiny, key=signals.batch_jitter), Cost(measured, "running", "per_sample")
    return Cause(
        "batch_too_small",
        whole.severity if whole.exceeds(NOTABLE) else "info",
        layer.layer,
        f"Layer {layer.layer} took its statistics from batches of only {layer.batch_size}, so the network "
        "has learnt to rely on each sample being normalized by itself. No fixed statistics can do that. "
        f"{whole.sentence('when each sample is normalized by itself')}",
        {"batch_size": layer.batch_size or 0, "jitter": signals.batch_jitter(layer), **whole.evidence},
        [Remedy("normalize_each_sample", tiny)],
        cure="per_sample",
        echoes=_ECHOES,
    )


def batch_too_small(measured: Measurements) -> Cause | None:
    cost = cost_of(measured, "batch", "precise")
    if cost is None or not (layers := _batch_norms(measured)):
        return None
    layer = max(layers, key=signals.batch_jitter)
    jitter = signals.batch_jitter(layer)
    if layer.batch_size is None:
        return None
    tiny = layer.batch_size <= TINY_BATCH and jitter > _TINY_BATCH_JITTER
    if not (tiny or jitter > _JITTER_OF_NOTE):
        return None
    is_costly = cost.exceeds(_COST_OF_NOTE)
    # A hard task is not fitted either, so this counts only for a run whose training was seen.
    is_hampered = measured.was_watched and not signals.fits_training_data(measured)
    # A batch of one brings no luck, and the few positions at the bottom of a U-Net have a way around them.
    typical = jitter if measured.was_watched else median_high(map(signals.batch_jitter, layers))
    is_grave = typical > _GRAVE_JITTER and (measured.was_watched or layer.batch_size > 1)
    matters = is_grave or (typical > _JITTER_ALARM and is_costly) or (tiny and is_hampered)
    harm = (
        "Such noise goes into the weights, where recalibrating does not undo it."
        if is_grave
        else "Only training with larger batches shows whether that harmed the weights."
    )
    return Cause(
        "batch_too_small",
        ("error" if is_grave else "warning") if matters else "info",
        layer.layer,
        f"Layer {layer.layer} takes its statistics from batches of only {layer.batch_size}. Their mean "
        f"is typically {jitter:.2f} standard deviations from the true one, so what the network sees of "
        f"a sample depends on the luck of its batch. The model scores {measured.show('batch')} in such "
        f"batches, as it was trained, and {measured.show('precise')} with the true statistics. {harm}",
        {
            "batch_size": layer.batch_size,
            "values_per_channel": layer.batch_size * layer.positions,
            "jitter": jitter,
            "train_mode_cost": cost.gain,
        },
        [Remedy("enlarge_batches", measured.layers)],
        cure="precise",
        echoes=_ECHOES,
    )


def _batch_norms(measured: Measurements) -> list[LayerMeasurements]:
    return [layer for layer in measured.layers if not layer.is_instance_norm]


RULES = [batches_not_shuffled, relies_on_own_statistics, batch_too_small]
