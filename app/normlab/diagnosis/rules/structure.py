"""Models whose eval mode is built wrongly: it is random, it reads the batch, or one norm serves twice."""

from normlab.diagnosis.costs import GRAVE, NOTABLE, Cost, cost_of
from normlab.diagnosis.measurements import Measurements
from normlab.diagnosis.rules.remedies import STATISTICS, Cause, Remedy, named

_CALL_GAP_OF_NOTE = 0.3


def random_in_eval(measured: Measurements) -> Cause | None:
    if (randomness := measured.randomness) is None:
        return None
    cost = cost_of(measured, "running", "without_dropout")
    source = "applies dropout" if cost else "draws random numbers"
    return Cause(
        "random_in_eval",
        cost.severity if cost else "warning",
        randomness.module,
        f"In eval mode the same input gives another output each time, because {named(randomness.module)} "
        f"still {source}. {cost.sentence('without that dropout') if cost else ''}",
        cost.evidence if cost else {},
        [Remedy("obey_eval_mode")],
    )


def batch_dependent(measured: Measurements) -> Cause | None:
    if (dependence := measured.batch_dependence) is None:
        return None
    if dependence.stays_in_train_mode:
        reason = "stays in train mode after eval()"
    else:
        reason = "keeps no running statistics" if dependence.places else "mixes the samples of a batch"
    cost, outcome = cost_of(measured, "running", "shuffled"), ""
    alone = cost_of(measured, "alone", "running")
    if cost and (alone is None or cost.exceeds(NOTABLE)):
        outcome = f" {cost.sentence('in shuffled batches as large as in training', 'on the given loader')}"
    elif cost := alone:
        outcome = f" {cost.sentence('in batches', 'on one sample at a time')}"
    if dependence.places and "precise" in measured.scores:
        outcome += f" With fixed statistics it scores {measured.show('precise')}, in batches of any size."
    return Cause(
        "batch_dependent",
        "error" if cost and cost.exceeds(GRAVE) else "warning",
        dependence.module,
        "In eval mode a sample's output depends on the other samples in its batch, because "
        f"{named(dependence.module)} {reason}.{outcome}",
        cost.evidence if cost else {},
        [Remedy("keep_statistics")],
        cure="precise" if dependence.places else None,
        echoes=STATISTICS,
    )


def shared_layer(measured: Measurements) -> Cause | None:
    shared = [layer for layer in measured.layers if layer.calls > 1 and not layer.frozen]
    beyond_pooling = cost_of(measured, "precise", "per_call")
    if not shared or beyond_pooling is None:
        return None
    layer, cost = max(shared, key=lambda each: each.call_gap), Cost(measured, "running", "per_call")
    matters = beyond_pooling.exceeds(NOTABLE) and cost.exceeds(NOTABLE)
    if not (matters or layer.call_gap > _CALL_GAP_OF_NOTE):
        return None
    return Cause(
        "shared_layer",
        cost.severity if matters else "info",
        layer.layer,
        f"Layer {layer.layer} runs {layer.calls} times in one forward pass. Training normalizes each call "
        "by itself, but eval mode uses one mixture of their statistics for all of them. "
        f"{cost.sentence('with statistics for each call')}",
        {"calls": layer.calls, "call_gap": layer.call_gap, **cost.evidence},
        [Remedy("unshare_layer", [layer])],
        cure="per_call",
        echoes={"variance_collapse", "batch_too_small", "did_not_learn", *STATISTICS},
    )


RULES = [random_in_eval, batch_dependent, shared_layer]
