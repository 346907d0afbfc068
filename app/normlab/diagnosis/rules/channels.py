"""Channels that have stopped working: their running variance has collapsed, or they carry no signal."""

from statistics import median

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, cost_of
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.diagnosis.rules.remedies import STATISTICS, Cause, Remedy, is_hasty

_COLLAPSE_RATIO = 30.0
_COLLAPSED_SHARE_ALARM = 0.5
_DEAD_SHARE_ALARM = 0.4
_DEAD_SHARE_OF_NOTE = 0.1
_GRAVE_DEAD_SHARE = 0.9
_WAYS_TO_DIE = {
    "constant_channels": (signals.constant_channels, "get the same input from every sample"),
    "silenced_channels": (signals.silenced_channels, "have a learned scale (weight) near 0"),
    "shut_channels": (signals.shut_channels, "have so low a bias that their ReLU never fires"),
}


def variance_collapse(measured: Measurements) -> Cause | None:
    collapsed = [layer for layer in measured.layers if _collapsed_share(layer) > _COLLAPSED_SHARE_ALARM]
    cost = cost_of(measured, "running", "precise")
    # A pretrained network may have been fine-tuned around such values, and be none the worse.
    if not collapsed or not (measured.was_watched or cost is None or cost.exceeds(NOTABLE)):
        return None
    layer = collapsed[0]
    running_var, true_var = median(layer.running_var), median(layer.true_var)
    evidence = {"collapsed_share": _collapsed_share(layer), "running_var": running_var, "true_var": true_var}
    if measured.divergence is not None:
        outcome = f"Training diverged at step {measured.divergence.step or 0:,}."
    elif cost and cost.gain > 0:
        outcome = cost.sentence("with the true statistics")
        evidence |= cost.evidence
    else:
        outcome = "It was trained around these values, so only training again helps."
    return Cause(
        "variance_collapse",
        "error",
        layer.layer,
        f"The running variance of layer {layer.layer} has collapsed in {_collapsed_share(layer):.0%} of "
        f"its channels: it is {running_var:.2g}, while the input still varies. The layer divides by the "
        f"square root of that, so it blows its input up instead of normalizing it. {outcome}",
        evidence,
        [_restore_variance(layer, measured)],
        cure="precise",
        echoes={"dead_channels", "degenerate_norm", "did_not_learn", *STATISTICS},
    )


def _collapsed_share(layer: LayerMeasurements) -> float:
    # Constant inputs let every channel's variance decay alike too, and rightly so.
    if signals.decays_blindly(layer) and not signals.constant_channels(layer):
        return 1
    return signals.collapsed_share(layer, _COLLAPSE_RATIO)


def _restore_variance(layer: LayerMeasurements, measured: Measurements) -> Remedy:
    if not layer.averaging.tracks_variance:
        return Remedy(
            "track_variance", [each for each in measured.layers if not each.averaging.tracks_variance]
        )
    others = [each for each in measured.layers if each is not layer]
    return Remedy("lower_momentum" if is_hasty(layer) else "restart_variance", [layer, *others])


def dead_channels(measured: Measurements) -> Cause | None:
    shares = [(layer, _dead_share(layer)) for layer in measured.layers]
    alarmed = [(layer, share) for layer, share in shares if share > _DEAD_SHARE_ALARM]
    noted = alarmed or [(layer, share) for layer, share in shares if share > _DEAD_SHARE_OF_NOTE]
    # Pretrained networks have a few layers that are nearly unused, and residual branches may start so.
    if not noted or not (measured.was_watched or len(alarmed) >= len(shares) / 2):
        return None
    layer, share = noted[0]
    counts = {name: len(find(layer)) for name, (find, _) in _WAYS_TO_DIE.items()}
    kinds = [f"{counts[name]} {words}" for name, (_, words) in _WAYS_TO_DIE.items() if counts[name]]
    matters = bool(alarmed) and not signals.fits_training_data(measured)
    is_grave = any(share > _GRAVE_DEAD_SHARE for _, share in alarmed)
    return Cause(
        "dead_channels",
        ("error" if is_grave else "warning") if matters else "info",
        layer.layer,
        f"{share:.0%} of the {len(layer.true_var)} channels of layer {layer.layer} carry no signal: "
        f"{'; '.join(kinds)}. The network is that much narrower than you built it, and scores "
        f"{measured.show('running')}; only training again shows what that cost."
        + ("" if matters else " Training often leaves some channels unused."),
        {"dead_share": share, **counts},
        [Remedy("revive_channels", [layer for layer, _ in alarmed if matters])],
        cure="precise",
        echoes={"degenerate_norm", "did_not_learn", *STATISTICS},
    )


def _dead_share(layer: LayerMeasurements) -> float:
    dead = {channel for find, _ in _WAYS_TO_DIE.values() for channel in find(layer)}
    return len(dead) / len(layer.true_var)


RULES = [variance_collapse, dead_channels]
