"""Training that went wrong as a whole: it overflowed, or the model learnt nothing."""

import math

from normlab.diagnosis import signals
from normlab.diagnosis.costs import GRAVE, NOTABLE, Cost, cost_of
from normlab.diagnosis.measurements import CURES, Divergence, Measurements, Trial
from normlab.diagnosis.rules.channels import variance_collapse
from normlab.diagnosis.rules.remedies import STATISTICS, Cause, Remedy
from normlab.text import counted

_NO_FIT, _SOME_FIT = 0.99, 0.8
_SLIGHT_LEAD, _CLEAR_LEAD = 0.005, 0.25


def diverged(measured: Measurements) -> Cause | None:
    divergence = measured.divergence
    if divergence is None:
        return None
    if (collapse := variance_collapse(measured)) is not None:
        reason, remedies = "It follows from the collapsed variance: fix that first.", collapse.remedies
    elif divergence.step == 1:
        reason = (
            "No weight had been updated yet, so look for huge values in the data or the layers' settings."
        )
        remedies = []
    else:
        reason = (
            "Most often the steps are too large: each overshoots further than the last, until the numbers "
            "overflow."
        )
        remedies = [Remedy("lower_learning_rate")]
    evidence: dict[str, float] = {} if divergence.step is None else {"step": divergence.step}
    return Cause("diverged", "error", divergence.layer, f"{_origin(divergence)} {reason}", evidence, remedies)


def _origin(divergence: Divergence) -> str:
    if divergence.step is None:
        return f"Training diverged: layer {divergence.layer} has NaN or infinity in its weights."
    when = f"Training diverged: at step {divergence.step:,} the loss was no longer a finite number."
    if divergence.layer is None:
        return f"{when} Every layer's output was still finite."
    if divergence.weights_finite:
        return f"{when} The first to give NaN or infinity was layer {divergence.layer}."
    return f"{when} The step before had left NaN or infinity in the weights of layer {divergence.layer}."


def statistics_not_finite(measured: Measurements) -> Cause | None:
    broken = [layer for layer in measured.layers if signals.broken_channels(layer)]
    cost = cost_of(measured, "running", "precise")
    if not broken or cost is None:
        return None
    layer = broken[0]
    later = f", and so do those of {len(broken) - 1} later layers" if len(broken) > 1 else ""
    return Cause(
        "statistics_not_finite",
        "error",
        layer.layer,
        f"The running statistics of layer {layer.layer} hold NaN or infinity in "
        f"{signals.broken_channels(layer)} of {len(layer.running_var)} channels{later}. One batch that "
        "overflowed is enough, since an average never recovers from it, and training goes on as if nothing "
        f"had happened. {cost.sentence('with the true statistics')}",
        {"broken_channels": signals.broken_channels(layer), "broken_layers": len(broken), **cost.evidence},
        [Remedy("recalibrate"), Remedy("guard_against_overflow")],
        cure="precise",
        echoes={"variance_collapse", *STATISTICS},
    )


def lead_over_a_constant(measured: Measurements, trial: Trial = "running") -> Cost | None:
    baseline: Trial = "baseline" if "baseline" in measured.scores else "mismatched"
    lead = cost_of(measured, baseline, trial)
    return None if lead is None or math.isnan(measured.scores[baseline].value) else lead


def is_no_better_than_a_constant(measured: Measurements) -> bool:
    """In eval mode, and with every fault undone that a trial could undo."""
    if (lead := lead_over_a_constant(measured)) is None:
        return False
    undone: list[Trial] = ["train_mode", "switched", "shuffled", "without_dropout", "float32", *CURES]
    for trial in (trial for trial in undone if trial in measured.scores):
        if Cost(measured, lead.with_fault, trial).exceeds(GRAVE) and (
            Cost(measured, "running", trial).exceeds(NOTABLE)
        ):
            return False
    if not lead.is_beyond_chance:
        return not _halves_the_error(lead)
    if measured.loss_ratio is None:
        return not lead.exceeds(_SLIGHT_LEAD)
    # Random weights can score above the baseline, but they do not lower the loss.
    return measured.loss_ratio > _NO_FIT and not lead.exceeds(_CLEAR_LEAD)


def _halves_the_error(lead: Cost) -> bool:
    """On a handful of samples even a perfect score is within chance, and that is no sign of a fault."""
    metric, baseline = lead.measured.metric, lead.measured.scores[lead.with_fault].value
    best = metric.highest if metric.higher_is_better else metric.lowest
    return lead.gain >= abs(baseline - (best or 0)) / 2


def did_not_learn(measured: Measurements) -> Cause | None:
    lead = lead_over_a_constant(measured)
    if lead is None or not is_no_better_than_a_constant(measured):
        return None
    trial = lead.with_fault
    instead = (
        "always giving the same answer" if trial == "baseline" else "giving each sample another's output"
    )
    evidence = {"score": measured.scores["running"].value, "baseline": measured.scores[trial].value}
    if measured.loss_ratio is None:
        reason = "Train mode does no better." if "train_mode" in measured.scores else ""
    else:
        evidence["loss_ratio"] = measured.loss_ratio
        reason = (
            "It does fit its training data, so what it learnt there does not carry over: the inputs may say "
            "little about the label, or the samples are too few."
            if measured.loss_ratio < _SOME_FIT
            else "On its training data too, its loss is hardly below that of such an answer."
        )
    is_luck = lead.gain > 0 and not lead.is_beyond_chance
    luck = f" On {counted(measured.val_samples, 'sample')}, chance can explain that lead." * is_luck
    may_have_learnt = not lead.is_beyond_chance and (measured.loss_ratio or 0) <= _NO_FIT
    is_uncertain = may_have_learnt and lead.may_reach(GRAVE if is_luck else _CLEAR_LEAD)
    return Cause(
        "did_not_learn",
        "warning" if is_uncertain else "error",
        None,
        f"The model's {measured.metric.label} is {measured.show('running')}, and {instead} scores "
        f"{measured.show(trial)}.{luck} "
        f"{'More validation samples would tell whether it has learnt anything.' if is_uncertain else reason}",
        evidence,
        [Remedy("help_it_learn")],
    )


RULES = [statistics_not_finite, did_not_learn]
