"""Remedies for a run of the service: words about its spec, and a patch to run it again with."""

from collections.abc import Iterable, Mapping
from functools import partial

from pydantic import JsonValue

from normlab.diagnosis import signals
from normlab.diagnosis.costs import cost_of
from normlab.diagnosis.findings import Diagnosis, Patch
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.diagnosis.rules import remedies
from normlab.diagnosis.rules.causes import explain
from normlab.diagnosis.rules.remedies import Advice, Remedy
from normlab.diagnosis.rules.shift import ADAPTING_PAYS
from normlab.spec import Spec
from normlab.text import counted

_USUAL_LEARNING_RATE = {"sgd": 0.05, "adamw": 0.001}
_USUAL_WEIGHT_DECAY = {"sgd": 0.0005, "adamw": 0.01}
_SOUND_BATCH_SIZE = 32
# A run of this many steps has not lost much by taking fewer, larger ones.
_AMPLE_STEPS = 2000
_FEW_STEPS = 100


def diagnose(spec: Spec, measurements: Measurements) -> Diagnosis:
    diagnosis = explain(measurements, partial(_advise, spec, measurements))
    for finding in diagnosis.findings:
        if finding.code == "diverged":
            finding.evidence["lr"] = spec.training.peak_lr
    return diagnosis


def _advise(spec: Spec, measured: Measurements, remedy: Remedy) -> Advice:
    layers = remedy.layers
    match remedy.action:
        case "recalibrate":
            return Advice("The recalibrated checkpoint has the true statistics.")
        case "raise_momentum":
            fix = _momenta(remedies.higher_momenta(layers)) or _more_steps(measured)
            return Advice("Raise the layer's momentum, or train for longer.", fix)
        case "lower_momentum":
            return _lower_momentum(remedy)
        case "catch_up":
            return _catch_up(spec, remedy)
        case "drop_last_batch":
            return Advice("Leave that batch out with drop_last: true.", {"training.drop_last": True})
        case "remove_dropout":
            fix = {place: 0.0 for layer in layers for place in layer.dropouts}
            return Advice("Move the dropout after the last normalization layer, or remove it.", fix)
        case "shuffle":
            return Advice(
                "Shuffle the training data.", {} if spec.training.shuffle else {"training.shuffle": True}
            )
        case "enlarge_batches" | "normalize_each_sample":
            return _larger_batches(spec, measured)
        case "track_variance":
            words = "With track_variance: false the variance decays whatever the data. Set it to true."
            return Advice(words, _on_layers(layers, "track_variance", True))
        case "restart_variance":
            from_zero = [layer for layer in layers if layer.averaging.initial_variance < 1]
            faster = _momenta(remedies.higher_momenta(layer for layer in layers if not layer.frozen))
            words = (
                "The variance has hardly left its starting value. Start it at 1, and let it follow the data."
            )
            return Advice(words, _on_layers(from_zero, "initial_variance", 1.0) | faster)
        case "revive_channels":
            otherwise = "Look for inputs that never change, or try a lower learning rate with a warm-up."
            return _too_strong(spec) or Advice(otherwise if layers else "")
        case "lower_learning_rate" | "guard_against_overflow":
            peak = spec.training.peak_lr
            fix = _learning_rate(spec, min(peak / 10, _USUAL_LEARNING_RATE[spec.training.optimizer.type]))
            return Advice(f"Lower the learning rate, which is {peak:g}.", fix)
        case "match_splits":
            return _match_splits(measured)
        case "keep_statistics":
            places = measured.batch_dependence.places if measured.batch_dependence else []
            fix = {f"{place}.track_running_stats": True for place in places}
            return Advice("Set track_running_stats: true, or use a norm that needs no batch.", fix)
        case "help_it_learn":
            return _too_strong(spec) or _too_weak(spec, measured)
        case "unshare_layer" | "obey_eval_mode":
            return Advice("")  # No spec builds such a network.


def _on_layers(layers: Iterable[LayerMeasurements], field: str, value: JsonValue) -> Patch:
    return {f"{layer.place}.{field}": value for layer in layers}


def _momenta(by_place: Mapping[str, float]) -> Patch:
    return {f"{place}.momentum": momentum for place, momentum in by_place.items()}


def _more_steps(measured: Measurements) -> Patch:
    return {"training.steps": max(4 * measured.steps, _FEW_STEPS)}


def _learning_rate(spec: Spec, peak: float) -> Patch:
    """The `lr` that gives this peak at the run's batch size."""
    training = spec.training
    base = training.optimizer.base_batch_size or training.batch_size
    return {"training.optimizer.lr": float(f"{peak * base / training.batch_size:.3g}")}


def _lower_momentum(remedy: Remedy) -> Advice:
    words, momentum = (
        "Lower the layer's momentum, to average over more samples.",
        remedy.layers[0].averaging.momentum,
    )
    if remedies.looks_like_keras(remedy.layers[0]):
        words += (
            f" Did {momentum:g} come from Keras? There it weights the old value, which is called decay here, "
            f"and means a momentum of {1 - momentum:.3g}."
        )
    return Advice(words, _momenta(remedies.lower_momenta(remedy.layers)))


def _catch_up(spec: Spec, remedy: Remedy) -> Advice:
    fix = _momenta(remedies.higher_momenta(remedy.layers))
    ways = ["raise the layer's momentum"] if fix else []
    if spec.training.schedule == "constant":
        fix["training.schedule"] = "cosine"
        ways.append("let the learning rate fall to 0 with the cosine schedule")
    words = f"To let them catch up, {' and '.join(ways) or 'train for longer or at a lower learning rate'}."
    if spec.training.random_crop:
        words += " They also describe randomly cropped images, which eval mode never sees."
    return Advice(words, fix)


def _larger_batches(spec: Spec, measured: Measurements) -> Advice:
    training, ranks = spec.training, spec.resources.world_size
    split = [
        layer
        for layer in measured.layers
        if layer.batch_size is not None and layer.batch_size < min(training.batch_size, _SOUND_BATCH_SIZE)
    ]
    fix = _on_layers([layer for layer in split if layer.ghost_batches], "ghost_batch_size", None)
    ways = ["do without ghost batches"] if fix else []
    if split and ranks > 1:
        fix |= _on_layers(split, "statistics_group_size", 0)
        ways.append("share the statistics between ranks")
    wanted = min(-(-_SOUND_BATCH_SIZE // ranks), measured.train_rows // ranks) * ranks
    if wanted > training.batch_size:
        fix["training.batch_size"] = wanted
        ways.append(f"raise the batch size to {wanted}")
        # The same epochs in larger batches are fewer steps, which a short run cannot spare.
        needed = min(measured.steps, _AMPLE_STEPS)
        if training.epochs is not None and training.epochs * (measured.train_rows // wanted) < needed:
            fix["training.steps"] = needed
    freezing = "keep the pretrained statistics with frozen: true, or " if spec.network.pretrained else ""
    renorm = ""
    if remedies.renorm_helps(measured.layers) and not getattr(spec.network.norm, "renorm", False):
        renorm = " To keep batch norm, renorm: true wins back a part of the loss."
    return Advice(
        f"To normalize more samples together, {' and '.join(ways) or 'add more data'}. Where batches must "
        f"stay small, {freezing}use online_batch_norm, group_norm or layer_norm, which need no batch."
        + renorm,
        fix,
    )


def _match_splits(measured: Measurements) -> Advice:
    words = (
        "No setting fixes this. Check that both splits were prepared in the same way (units, brightness, "
        "source), or add data like the validation data to the training data."
    )
    if offers_adapted_checkpoint(measured):
        words += " If such data is what the model will be given, take the adapted checkpoint."
    return Advice(words)


def _too_strong(spec: Spec) -> Advice | None:
    """The settings that are far above the usual ones, if there are any."""
    optimizer = spec.training.optimizer
    usual_decay, usual_rate = _USUAL_WEIGHT_DECAY[optimizer.type], _USUAL_LEARNING_RATE[optimizer.type]
    causes, fix = [], Patch()
    if optimizer.weight_decay > 2 * usual_decay:
        causes.append(f"A weight decay of {optimizer.weight_decay:g} pulls weights to 0: lower it.")
        fix["training.optimizer.weight_decay"] = usual_decay
    if (optimizer.norm_weight_decay or 0) > 2 * usual_decay:
        causes.append(
            f"A norm_weight_decay of {optimizer.norm_weight_decay:g} pulls the scales to 0: lower it."
        )
        fix["training.optimizer.norm_weight_decay"] = 0.0
    if (peak := spec.training.peak_lr) > 10 * usual_rate:
        causes.append(f"A learning rate of {peak:g} can switch ReLUs off for good: lower it.")
        fix |= _learning_rate(spec, usual_rate)
    return Advice(" ".join(causes), fix) if causes else None


def _too_weak(spec: Spec, measured: Measurements) -> Advice:
    peak, usual = spec.training.peak_lr, _USUAL_LEARNING_RATE[spec.training.optimizer.type]
    if peak < usual / 10:
        return Advice(
            f"A learning rate of {peak:g} hardly moves the weights: raise it.", _learning_rate(spec, usual)
        )
    if measured.steps < _FEW_STEPS and not signals.fits_training_data(measured):
        return Advice(
            f"It took only {counted(measured.steps, 'step')}: train for longer.", _more_steps(measured)
        )
    if spec.training.metric == measured.metric.name == "accuracy" and (measured.value("baseline") or 0) > 0.8:
        words = "One class is most of the data, so leave the metric out: the default suits such classes."
        return Advice(words, {"training.metric": None})
    return Advice("Check that the label is the right column, and that the inputs can predict it.")


def offers_adapted_checkpoint(measured: Measurements) -> bool:
    cost = cost_of(measured, "precise", "adapted")
    return cost is not None and cost.chance is not None and cost.exceeds(ADAPTING_PAYS)
