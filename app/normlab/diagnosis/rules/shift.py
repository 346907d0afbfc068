"""Validation data that does not look like the training data."""

import math

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, Cost, cost_of
from normlab.diagnosis.measurements import LayerMeasurements, Measurements
from normlab.diagnosis.rules.remedies import Cause, Remedy
from normlab.diagnosis.rules.training import lead_over_a_constant

_MEAN_ALARM = 0.25
_VARIANCE_ALARM = 0.4
_BEYOND_CHANCE = 3.0
# For a shift that is below the alarms: at the first layer, chance passes this about once in 500 times.
_FAR_BEYOND_CHANCE = 4.0
ADAPTING_PAYS = 0.02
_DROP_OF_NOTE = 0.03
_GROSS_LEVEL = 2.5


def validation_shift(measured: Measurements) -> Cause | None:
    cost = cost_of(measured, "precise", "adapted")
    if cost is None or not measured.layers:
        return None
    samples = 1 / (1 / measured.val_samples + 1 / measured.train_samples)
    # Data enters at the front, so the first layer to see a shift is where to look.
    first = measured.layers[0]
    layer = next((layer for layer in measured.layers if _alarm_level(layer, samples) > 1), first)
    level = _alarm_level(layer, samples)
    if cost.chance is None:  # 0.1.0 measured too little to tell a mild shift from luck.
        shows, matters = level > 1, cost.exceeds(ADAPTING_PAYS) or level > _GROSS_LEVEL
    else:
        # Deeper layers differ too where the network has merely learnt its training samples by heart.
        at_input = _times_chance(first, samples) > _FAR_BEYOND_CHANCE
        is_gross = at_input and level > _GROSS_LEVEL and cost.may_reach(NOTABLE)
        # Statistics from few samples differ by luck, and one set of them may then happen to score better.
        differs = any(_times_chance(each, samples) > _BEYOND_CHANCE for each in measured.layers)
        matters = (
            (differs and cost.exceeds(ADAPTING_PAYS)) or is_gross or (at_input and _scores_drop(measured))
        )
        shows = matters or (at_input and level > 1)
    if not shows:
        return None
    gap, lead = signals.validation_gap(layer), lead_over_a_constant(measured, "adapted")
    return Cause(
        "validation_shift",
        cost.severity if matters else "info",
        layer.layer,
        f"The validation data differs from the training data. At layer {layer.layer} its mean lies "
        f"{gap.mean:.2f} standard deviations away, and its variance is off by a factor of "
        f"{math.exp(gap.variance):.3g}. {_outcome(cost)}",
        {
            "mean_gap": gap.mean,
            "variance_gap": gap.variance,
            f"adapted_{measured.metric.name}": measured.scores["adapted"].value,
            **cost.evidence,
        },
        [Remedy("match_splits")],
        echoes={"did_not_learn"} if lead and lead.is_beyond_chance else set(),
    )


def _scores_drop(measured: Measurements) -> bool:
    drop = cost_of(measured, "precise", "train")
    return measured.is_like_for_like and drop is not None and drop.exceeds(_DROP_OF_NOTE)


def _outcome(cost: Cost) -> str:
    show = cost.measured.show
    on_training_data = f"; on the training data it scores {show('train')}" * ("train" in cost.measured.scores)
    scores = (
        f"The model scores {show('precise')} with the training data's statistics, and {show('adapted')} with "
        f"the validation data's own{on_training_data}."
    )
    if cost.exceeds(NOTABLE):
        return f"Train mode hides this, since each batch is normalized by itself. {scores}"
    return f"{scores} So other statistics would not fix it."


def _alarm_level(layer: LayerMeasurements, samples: float) -> float:
    """Small splits differ by chance, so they must differ by more."""
    gap, chance = signals.validation_gap(layer), signals.chance_gap(layer, samples)
    return max(
        gap.mean / max(_MEAN_ALARM, _BEYOND_CHANCE * chance.mean),
        gap.variance / max(_VARIANCE_ALARM, _BEYOND_CHANCE * chance.variance),
    )


def _times_chance(layer: LayerMeasurements, samples: float) -> float:
    pairs = zip(signals.validation_gap(layer), signals.chance_gap(layer, samples), strict=True)
    return max(gap / max(chance, 1e-3) for gap, chance in pairs)


RULES = [validation_shift]
