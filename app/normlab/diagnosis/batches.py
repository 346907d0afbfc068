"""Batches whose statistics do not stand for the data: they are too small, or not drawn at random."""

from normlab.diagnosis import fixes, signals
from normlab.diagnosis.costs import Cost
from normlab.diagnosis.findings import Finding, Patch
from normlab.diagnosis.measurements import Measurements
from normlab.spec import Spec

_DISPERSION_ALARM = 3.0
_FAILED_TO_LEARN = 0.6

_JITTER_OF_NOTE = 0.3
_JITTER_ALARM = 0.4
_GRAVE_JITTER = 0.6
_COST_OF_NOTE = 0.03
# An image's many positions steady a tiny batch, but not enough where the network then fails to fit its data.
_TINY_BATCH = 4
_TINY_BATCH_JITTER = 0.15

_SOUND_BATCH_SIZE = 32
# A run of this many steps has not lost much by taking fewer, larger ones.
_AMPLE_STEPS = 2000


def batches_not_shuffled(spec: Spec, measured: Measurements) -> Finding | None:
    order = measured.order
    if order is None or not max(order.class_dispersion, order.dispersion) > _DISPERSION_ALARM:
        return None
    layer = measured.layers[0].layer
    if order.class_dispersion > _DISPERSION_ALARM:
        cause, differing, dispersion = "by class", "their mix of classes", order.class_dispersion
    else:
        cause, differing, dispersion = "perhaps by source", "their mean", order.dispersion
    return Finding(
        code="batches_not_shuffled",
        severity="error" if (measured.train_accuracy or 0) < _FAILED_TO_LEARN else "warning",
        layer=layer,
        message=(
            f"The training data arrives sorted, {cause}: runs of {order.window} consecutive samples vary in "
            f"{differing} at least {int(dispersion):,} times as much as random ones would. Layer {layer} "
            "removes what a batch has in common, which here is what the network should learn, and its "
            "running statistics describe only the last few batches. "
            f"The model scores {measured.accuracy.running:.1%}. The damage is in the weights, so only a "
            "rerun shows what it cost. Shuffle the training data."
        ),
        evidence=order.model_dump(),
        fix=None if spec.training.shuffle else {"training.shuffle": True},
    )


def batch_too_small(spec: Spec, measured: Measurements) -> Finding | None:
    batch, precise = measured.accuracy.batch, measured.accuracy.precise
    if batch is None or precise is None or not measured.layers:
        return None
    layer = max(measured.layers, key=signals.batch_jitter)
    jitter, cost = signals.batch_jitter(layer), Cost(batch, precise, measured.val_samples)
    if layer.batch_size is None:
        return None
    tiny = layer.batch_size <= _TINY_BATCH and jitter > _TINY_BATCH_JITTER
    if not (tiny or jitter > _JITTER_OF_NOTE):
        return None
    matters = (
        jitter > _GRAVE_JITTER
        or (jitter > _JITTER_ALARM and cost.exceeds(_COST_OF_NOTE))
        or (tiny and not signals.fits_training_data(measured))
    )
    advice, fix = _larger_batches(spec, measured)
    return Finding(
        code="batch_too_small",
        severity=("error" if jitter > _GRAVE_JITTER else "warning") if matters else "info",
        layer=layer.layer,
        message=(
            f"Layer {layer.layer} takes its statistics from batches of only {layer.batch_size}. Their mean "
            f"is typically {jitter:.2f} standard deviations from the true one, so what the network sees of "
            f"a sample depends on the luck of its batch. The model scores {batch:.1%} in such batches, as it "
            f"was trained, and {precise:.1%} with the true statistics. The noise has gone into the weights, "
            f"so recalibrating does not undo it. {advice} Where batches must stay small, use "
            "online_batch_norm, group_norm or layer_norm, which need no batch."
        ),
        evidence={
            "batch_size": layer.batch_size,
            "values_per_channel": layer.batch_size * layer.positions,
            "jitter": jitter,
            "train_mode_cost": cost.accuracy,
        },
        fix=fix or None,
    )


def _larger_batches(spec: Spec, measured: Measurements) -> tuple[str, Patch]:
    training, ranks = spec.training, spec.resources.ranks
    split = [
        layer
        for layer in measured.layers
        if layer.batch_size is not None and layer.batch_size < min(training.batch_size, _SOUND_BATCH_SIZE)
    ]
    fix = fixes.on_layers([layer for layer in split if layer.ghost_batches], "ghost_batch_size", None)
    remedies = ["do without ghost batches"] if fix else []
    if split and ranks > 1:
        fix |= fixes.on_layers(split, "statistics_group_size", 0)
        remedies.append("share the statistics between ranks")
    wanted = min(-(-_SOUND_BATCH_SIZE // ranks), measured.train_rows // ranks) * ranks
    if wanted > training.batch_size:
        fix["training.batch_size"] = wanted
        remedies.append(f"raise the batch size to {wanted}")
        # The same epochs in larger batches are fewer steps, which a short run cannot spare.
        needed = min(measured.steps, _AMPLE_STEPS)
        if training.epochs is not None and training.epochs * (measured.train_rows // wanted) < needed:
            fix["training.steps"] = needed
    return f"To normalize more samples together, {' and '.join(remedies) or 'add more data'}.", fix
