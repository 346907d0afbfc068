"""Training that went wrong as a whole: it overflowed, or the model learnt nothing."""

import math

from normlab.diagnosis import signals
from normlab.diagnosis.costs import cost_of
from normlab.diagnosis.measurements import Divergence, Measurements
from normlab.diagnosis.rules.channels import variance_collapse
from normlab.diagnosis.rules.remedies import Cause, Remedy

_NO_FIT, _SOME_FIT = 0.99, 0.8
_CLEAR_LEAD = 0.25


def diverged(measured: Measurements) -> Cause | None:
    divergence = measured.divergence
    if divergence is None:
        return None
    if (collapse := variance_collapse(measured)) is not None:
        reason, remedies = "It follows from the collapsed variance: mend that first.", collapse.remedies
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
    )


def did_not_learn(measured: Measurements) -> Cause | None:
    lead = cost_of(measured, "baseline", "running")
    if lead is None or math.isnan(measured.scores["baseline"].value):
        return None
    loss_ratio = measured.loss_ratio or 0
    # Random weights can score above the baseline by luck, but they do not lower the loss.
    is_luck = loss_ratio > _NO_FIT and not lead.exceeds(_CLEAR_LEAD)
    if lead.gain > 0 and not is_luck:
        return None
    if loss_ratio < _SOME_FIT:
        reason = (
            "It does fit its training data, so what it learnt there does not carry over: the inputs may say "
            "little about the label, or the samples are too few."
        )
    else:
        reason = "On its training data too, its loss is hardly below that of such an answer."
    return Cause(
        "did_not_learn",
        "error",
        None,
        f"The model's {measured.metric.label} is {measured.show('running')}, and always giving the same "
        f"answer scores {measured.show('baseline')}. {reason}",
        {
            "score": measured.scores["running"].value,
            "baseline": measured.scores["baseline"].value,
            "loss_ratio": loss_ratio,
        },
        [Remedy("help_it_learn")],
    )
