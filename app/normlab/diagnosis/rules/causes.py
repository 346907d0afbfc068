"""From measurements to a diagnosis: the root cause first, and without its echoes."""

from collections.abc import Callable, Sequence

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, cost_of
from normlab.diagnosis.findings import Accuracies, Code, Diagnosis, Finding, TrialScores
from normlab.diagnosis.measurements import Measurements, Trial
from normlab.diagnosis.rules import batches, channels, running, shift, structure, training
from normlab.diagnosis.rules.remedies import Advice, Cause, Remedy

Rule = Callable[[Measurements], Cause | None]

# Each list has causes before their effects.
_AFTER_DIVERGENCE: list[Rule] = [channels.variance_collapse, training.diverged]
_AFTER_TRAINING: list[Rule] = [
    training.statistics_not_finite,
    structure.random_in_eval,
    structure.batch_dependent,
    structure.shared_layer,
    batches.batches_not_shuffled,
    channels.variance_collapse,
    batches.relies_on_own_statistics,
    batches.batch_too_small,
    channels.dead_channels,
    shift.validation_shift,
    running.wrong_running_statistics,
    batches.padding_in_statistics,
    training.did_not_learn,
]

_STATISTICS: set[Code] = {"stale_statistics", "noisy_statistics"}
_ECHOES: dict[Code, set[Code]] = {
    "statistics_not_finite": {"variance_collapse", *_STATISTICS},
    "batch_dependent": _STATISTICS,
    "shared_layer": {"variance_collapse", "batch_too_small", *_STATISTICS},
    "batches_not_shuffled": {"dead_channels", "batch_too_small", *_STATISTICS},
    "variance_collapse": {"dead_channels", *_STATISTICS},
    "dead_channels": _STATISTICS,
    "batch_too_small": {"batch_too_small", "dead_channels", *_STATISTICS},
}
_BAD_BATCHES: set[Code] = {"batches_not_shuffled", "batch_too_small"}
_GRAVEST_FIRST = ("error", "warning", "info")
_REPORTED: tuple[Trial, ...] = ("running", "precise", "batch", "adapted", "train")
_OVERFITTING = 0.05


def find_causes(measured: Measurements) -> list[Cause]:
    causes: list[Cause] = []
    for rule in _AFTER_TRAINING if measured.divergence is None else _AFTER_DIVERGENCE:
        cause = rule(measured)
        if cause is not None and not any(_explains(earlier, cause) for earlier in causes):
            causes.append(cause)
    return sorted(causes, key=_precedence)


def explain(measured: Measurements, advise: Callable[[Remedy], Advice]) -> Diagnosis:
    """The measurements decide what is found. `advise` only puts each remedy in the user's terms."""
    causes = find_causes(measured)
    values = {name: measured.value(name) for name in _REPORTED}
    return Diagnosis(
        accuracy=Accuracies(running=getattr(measured.scores.get("running"), "accuracy", None)),
        scores=TrialScores.model_validate(
            {"metric": measured.metric, "samples": measured.val_samples, **values}
        ),
        summary=" ".join(filter(None, [_acquittal(measured, causes), _extent(measured)])),
        findings=[_finding(cause, list(map(advise, cause.remedies))) for cause in causes],
    )


def _precedence(cause: Cause) -> tuple[int, bool]:
    """The gravest first. Batches that are merely on the small side give way to a fault with a proven cost."""
    is_mild_noise = (cause.code, cause.severity, cause.cure) == ("batch_too_small", "warning", "precise")
    return _GRAVEST_FIRST.index(cause.severity), is_mild_noise


def _explains(cause: Cause, effect: Cause) -> bool:
    if cause.severity == "info" or (cause.code in _BAD_BATCHES and running.has_own_cause(effect)):
        return False
    return effect.code == "did_not_learn" or effect.code in _ECHOES.get(cause.code, ())


def _finding(cause: Cause, advice: Sequence[Advice]) -> Finding:
    return Finding(
        code=cause.code,
        severity=cause.severity,
        layer=cause.layer,
        message=" ".join(filter(None, [cause.explanation, *(each.words for each in advice)])),
        evidence=cause.evidence,
        fix={path: value for each in advice for path, value in each.fix.items()} or None,
    )


def _acquittal(measured: Measurements, causes: Sequence[Cause]) -> str:
    """Where nothing is wrong, how far the measurements show that, and where to look instead."""
    if "running" not in measured.scores or any(cause.severity != "info" for cause in causes):
        return ""
    cost = cost_of(measured, "running", "precise")
    if cost is None:
        return "No layer keeps running statistics, and in eval mode a sample always gets the same output."
    if measured.layers and all(layer.frozen for layer in measured.layers):
        return "Every norm is frozen, so train mode and eval mode normalize alike."
    scores = f"the model scores {measured.show('running')} with them, and {measured.show('precise')}"
    if cost.chance is not None and cost.may_reach(2 * NOTABLE):
        verdict = (
            f"No fault shows in the running statistics: {scores} with fresh ones. More samples may show one."
        )
    else:
        verdict = f"The running statistics are not to blame: {scores} with fresh ones."
    drop = cost_of(measured, "precise", "train")
    if drop is None or measured.scored_on == "training":
        return verdict
    on_training_data = f"{verdict} On its training data it scores {measured.show('train')}"
    if drop.exceeds(_OVERFITTING):
        return f"{on_training_data}: it overfits, or the validation data is harder."
    if signals.fits_training_data(measured):
        return f"{on_training_data}."
    ways = ["less dropout before its norms"] if any(layer.dropouts for layer in measured.layers) else []
    ways.append("longer training or a larger network")
    return f"{on_training_data}, so what it lacks is in the weights: try {', '.join(ways)}."


def _extent(measured: Measurements) -> str:
    if not measured.val_samples:
        return ""
    part = f" of the {measured.val_rows:,}" if measured.val_rows > measured.val_samples else ""
    extent = f"The scores come from {measured.val_samples:,}{part} {measured.scored_on} samples."
    if unused := measured.unused_layers:
        names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if unused[3:] else "")
        extent += f" Not measured, because eval mode never runs them: {names}."
    return extent
