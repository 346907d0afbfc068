"""Channels that have stopped working: their running variance has collapsed, or they carry no signal."""

from statistics import median

from normlab.diagnosis import fixes, signals
from normlab.diagnosis.costs import Cost
from normlab.diagnosis.findings import Finding, Patch
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.spec import Spec

_COLLAPSE_RATIO = 30.0
_COLLAPSED_SHARE_ALARM = 0.5
_DEAD_SHARE_ALARM = 0.4
_DEAD_SHARE_OF_NOTE = 0.1
_GRAVE_DEAD_SHARE = 0.9
_USUAL_WEIGHT_DECAY = {"sgd": 0.0005, "adamw": 0.01}
_UNEXPLAINED = "Look for inputs that never change, or try a lower learning rate with a warm-up."
_WAYS_TO_DIE = {
    "constant_channels": (signals.constant_channels, "get the same input from every sample"),
    "silenced_channels": (signals.silenced_channels, "have a learned scale (weight) near 0"),
    "shut_channels": (signals.shut_channels, "have so low a bias that their ReLU never fires"),
}


def variance_collapse(spec: Spec, measured: Measurements) -> Finding | None:
    collapsed = [layer for layer in measured.layers if _collapsed_share(layer) > _COLLAPSED_SHARE_ALARM]
    if not collapsed:
        return None
    layer = collapsed[0]
    running_var, true_var = median(layer.running_var), median(layer.true_var)
    evidence = {"collapsed_share": _collapsed_share(layer), "running_var": running_var, "true_var": true_var}
    running, precise = measured.accuracy.running, measured.accuracy.precise
    if measured.divergence is not None:
        outcome = f"Training diverged at step {measured.divergence.step:,}."
    elif running is not None and precise is not None and precise > running:
        outcome = Cost(running, precise, measured.val_samples).sentence("with the true statistics")
        evidence["accuracy_cost"] = precise - running
    else:
        outcome = (
            f"The model scores {running:.1%}; it was trained around these values, so only a rerun helps."
        )
    advice, fix = _restore_variance(layer, measured)
    return Finding(
        code="variance_collapse",
        severity="error",
        layer=layer.layer,
        message=(
            f"The running variance of layer {layer.layer} has collapsed in {_collapsed_share(layer):.0%} of "
            f"its channels: it is {running_var:.2g}, while the input still varies. The layer divides by the "
            f"square root of that, so it blows its input up instead of normalizing it. {outcome} {advice}"
        ),
        evidence=evidence,
        fix=fix or None,
    )


def _collapsed_share(layer: LayerMeasurements) -> float:
    # Constant inputs let every channel's variance decay alike too, and rightly so.
    if signals.decays_blindly(layer) and not signals.constant_channels(layer):
        return 1
    return signals.collapsed_share(layer, _COLLAPSE_RATIO)


def _restore_variance(layer: LayerMeasurements, measured: Measurements) -> tuple[str, Patch]:
    if not layer.averaging.tracks_variance:
        blind = [other for other in measured.layers if not other.averaging.tracks_variance]
        advice = "With track_variance: false the variance decays whatever the data. Set it to true."
        return advice, fixes.on_layers(blind, "track_variance", True)
    if fixes.is_hasty(layer):
        advice = "The variance follows too few samples. Lower the layer's momentum."
        return advice, fixes.slower_averaging(measured.layers)
    from_zero = [other for other in measured.layers if other.averaging.initial_variance < 1]
    learning = [other for other in measured.layers if not other.frozen]
    fix = fixes.on_layers(from_zero, "initial_variance", 1.0) | fixes.faster_averaging(learning)
    return "The variance has hardly left its starting value. Start it at 1, and let it follow the data.", fix


def dead_channels(spec: Spec, measured: Measurements) -> Finding | None:
    shares = [(layer, _dead_share(layer)) for layer in measured.layers]
    alarmed = [(layer, share) for layer, share in shares if share > _DEAD_SHARE_ALARM]
    noted = alarmed or [(layer, share) for layer, share in shares if share > _DEAD_SHARE_OF_NOTE]
    if not noted:
        return None
    layer, share = noted[0]
    counts = {name: len(find(layer)) for name, (find, _) in _WAYS_TO_DIE.items()}
    kinds = [f"{counts[name]} {words}" for name, (_, words) in _WAYS_TO_DIE.items() if counts[name]]
    advice, fix = _revive(spec)
    matters = bool(alarmed) and not signals.fits_training_data(measured)
    grave = any(share > _GRAVE_DEAD_SHARE for _, share in alarmed)
    otherwise = _UNEXPLAINED if matters else "Training often leaves some channels unused."
    return Finding(
        code="dead_channels",
        severity=("error" if grave else "warning") if matters else "info",
        layer=layer.layer,
        message=(
            f"{share:.0%} of the {len(layer.true_var)} channels of layer {layer.layer} carry no signal: "
            f"{'; '.join(kinds)}. The network is that much narrower than you built it, and scores "
            f"{measured.accuracy.running:.1%}; only a rerun shows what that cost. {advice or otherwise}"
        ),
        evidence={"dead_share": share, **counts},
        fix=fix or None,
    )


def _dead_share(layer: LayerMeasurements) -> float:
    return len({channel for find, _ in _WAYS_TO_DIE.values() for channel in find(layer)}) / len(
        layer.true_var
    )


def _revive(spec: Spec) -> tuple[str, Patch]:
    optimizer = spec.training.optimizer
    usual_decay = _USUAL_WEIGHT_DECAY[optimizer.type]
    causes, fix = [], Patch()
    if optimizer.weight_decay > 2 * usual_decay:
        causes.append(f"A weight decay of {optimizer.weight_decay:g} pulls weights to 0: lower it.")
        fix["training.optimizer.weight_decay"] = usual_decay
    if (optimizer.norm_weight_decay or 0) > 2 * usual_decay:
        causes.append(
            f"A norm_weight_decay of {optimizer.norm_weight_decay:g} pulls the scales to 0: lower it."
        )
        fix["training.optimizer.norm_weight_decay"] = 0.0
    if (peak := spec.training.peak_lr) > 10 * (usual := fixes.usual_learning_rate(spec)):
        causes.append(f"A learning rate of {peak:g} can switch ReLUs off for good: lower it.")
        fix |= fixes.learning_rate(spec, usual)
    return " ".join(causes), fix
