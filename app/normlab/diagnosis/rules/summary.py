"""The sentences that go with every diagnosis: what was checked, on what, and where else to look."""

from collections.abc import Sequence

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, cost_of
from normlab.diagnosis.measurements import Measurements
from normlab.diagnosis.rules.modes import MODES
from normlab.diagnosis.rules.precision import headroom_in_words
from normlab.diagnosis.rules.remedies import Cause, listed
from normlab.diagnosis.rules.training import is_no_better_than_a_constant

_OVERFITTING = 0.05


def summarize(measured: Measurements, causes: Sequence[Cause]) -> str:
    parts = []
    if "running" in measured.scores and all(cause.severity == "info" for cause in causes):
        parts += [_of_statistics(measured) if "precise" in measured.scores else _of_modes(measured)]
        parts += [f"Checked: {'; '.join(measured.checked)}."] if measured.checked else []
    parts += [f"Not checked: {what} ({why})." for what, why in measured.unchecked.items()]
    return " ".join(
        filter(None, [*parts, _of_rare_classes(measured), headroom_in_words(measured), _extent(measured)])
    )


def _of_modes(measured: Measurements) -> str:
    cost = cost_of(measured, "running", "train_mode")
    if cost is None and not measured.has_labels and MODES in measured.checked:
        return "No fault shows in eval mode: apart from noise, train mode gives the same outputs."
    if cost is None:
        return "No layer keeps running statistics."
    scores = f"the model scores {measured.show('running')} in eval mode, and {measured.show('train_mode')}"
    more = " More samples may show a gap." if cost.may_reach(2 * NOTABLE) else ""
    return f"No fault shows in eval mode: {scores} in train mode.{more}"


def _of_statistics(measured: Measurements) -> str:
    """How far the measurements clear them, and where to look instead."""
    cost = cost_of(measured, "running", "precise")
    assert cost is not None
    if measured.layers and all(layer.frozen for layer in measured.layers):
        return "Every norm is frozen, so train mode and eval mode normalize alike."
    scores = f"the model scores {measured.show('running')} with them, and {measured.show('precise')}"
    if cost.exceeds(NOTABLE):
        verdict = f"The running statistics are a little behind: {scores} with fresh ones."
    elif cost.chance is not None and cost.may_reach(2 * NOTABLE):
        verdict = (
            f"No fault shows in the running statistics: {scores} with fresh ones. More samples may show one."
        )
    else:
        verdict = f"The running statistics fit: {scores} with fresh ones."
    drop = cost_of(measured, "precise", "train")
    if drop is None or measured.scored_on == "training":
        return verdict
    on_training_data = f"{verdict} On its training data it scores {measured.show('train')}"
    if drop.exceeds(_OVERFITTING):
        return f"{on_training_data}: it overfits, or the validation data is harder."
    if signals.train_accuracy(measured) is None or signals.fits_training_data(measured):
        return f"{on_training_data}."
    ways = ["less dropout before its norms"] if any(layer.dropouts for layer in measured.layers) else []
    ways.append("longer training or a larger network")
    return f"{on_training_data}, so what it lacks is in the weights: try {', '.join(ways)}."


def _of_rare_classes(measured: Measurements) -> str:
    if not measured.is_ranked or is_no_better_than_a_constant(measured):
        return ""
    return (
        "Its decisions hardly beat a constant, so it is scored by how well it ranks the samples. To find "
        "more of a rare class, lower the threshold."
    )


def _extent(measured: Measurements) -> str:
    if not measured.val_samples:
        return ""
    part = f" of the {measured.val_rows:,}" if measured.val_rows > measured.val_samples else ""
    extent = f"The scores come from {measured.val_samples:,}{part} {measured.scored_on} samples."
    if measured.unused_layers:
        extent += f" Not measured, because eval mode never runs them: {listed(measured.unused_layers)}."
    return extent
