"""Norms that cover the wrong values: too few, padding, or the future."""

import math
from statistics import median

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, cost_of
from normlab.diagnosis.measurements import Measurements, NormReach
from normlab.diagnosis.rules.remedies import Advice, Cause, layers_named
from normlab.diagnosis.rules.training import is_no_better_than_a_constant

_UNCENTRED = ("rms_norm", "l2_norm", "normalize_scale")
# Some large language models have an eps a little above their embeddings' variance, and are none the worse.
_EPS_OF_NOTE, _EPS_ALARM = 1, 10
_PADDING_MEAN_ALARM = 0.25
_PADDING_VARIANCE_ALARM = 0.3
_OUTPUT_CHANGE_OF_NOTE, _OUTPUT_CHANGE_ALARM = 0.01, 0.05


def too_few_values(measured: Measurements) -> Cause | None:
    def is_degenerate(norm: NormReach) -> bool:
        return norm.values == 1 or (norm.values == 2 and norm.type not in _UNCENTRED)

    if not (norms := list(filter(is_degenerate, measured.norms))):
        return None
    norm = norms[0]
    if norm.values == 2:
        covered, effect = "two values", "keeps only which of them is the larger"
    else:
        covered = "one value"
        effect = "keeps only its sign" if norm.type in _UNCENTRED else "gives the same output for every input"
    return Cause(
        "degenerate_norm",
        "error" if is_no_better_than_a_constant(measured) else "warning",
        norm.layer,
        f"Layer {norm.layer} takes its statistics from {covered}, so it {effect}.{_likewise(norms)} The "
        f"model scores {measured.show('running')}; only training again shows what that cost.",
        {"values": norm.values, "layers": len(norms)},
        [Advice("Use fewer groups or a wider layer, normalize along another axis, or remove the norm.")],
        echoes=frozenset({"degenerate_norm", "did_not_learn"}),
    )


def eps_outweighs_variance(measured: Measurements) -> Cause | None:
    running = [
        NormReach(layer=layer.layer, type="batch_norm", values=0, eps_ratio=layer.eps / variance)
        for layer in measured.layers
        if not layer.frozen and (variance := median(layer.true_var)) > 0
    ]
    norms = [norm for norm in (*measured.norms, *running) if norm.eps_ratio > _EPS_OF_NOTE]
    if not norms:
        return None
    norms.sort(key=lambda norm: norm.eps_ratio <= _EPS_ALARM)
    norm, is_useless = norms[0], is_no_better_than_a_constant(measured)
    matters = norm.eps_ratio > _EPS_ALARM and not signals.scores_well(measured)
    # Pretrained networks have a few batch norms that are nearly unused.
    if norm.type == "batch_norm" and not is_useless and 2 * len(norms) < len(running):
        return None
    return Cause(
        "degenerate_norm",
        ("error" if is_useless else "warning") if matters else "info",
        norm.layer,
        f"The eps of layer {norm.layer} is {norm.eps_ratio:,.3g} times the variance of its input. So it does "
        f"not normalize: its output is {1 / math.sqrt(1 + norm.eps_ratio):.2g} of the size that a larger "
        f"input gives.{_likewise(norms)} The model scores {measured.show('running')}; only training again "
        "shows what that cost.",
        {"eps_ratio": norm.eps_ratio, "layers": len(norms)},
        [Advice("Lower its eps, or scale up what goes into it.")],
        echoes=frozenset({"did_not_learn"}),
    )


def _likewise(norms: list[NormReach]) -> str:
    return f" The same holds for {layers_named(norm.layer for norm in norms[1:])}." if norms[1:] else ""


def future_leak(measured: Measurements) -> Cause | None:
    if (leak := measured.future_leak) is None:
        return None
    return Cause(
        "future_leak",
        "warning",
        leak.layers[0],
        f"The model is causal but for {layers_named(leak.layers)}, whose statistics run over time. When "
        "only the second half of a sequence changes, the outputs for its first half move by "
        f"{leak.change:.1%} of their spread, and not at all once the statistics are held fixed. So its score "
        "has seen the future, which it will not have when it streams or generates.",
        {"change": leak.change, "layers": len(leak.layers)},
        [Advice("Normalize each time step by itself, as LayerNorm over the channels does, and train again.")],
    )


def padding_in_running_statistics(measured: Measurements) -> Cause | None:
    padding = measured.padding
    if padding is None:
        return None
    is_far = padding.mean_gap > _PADDING_MEAN_ALARM or padding.variance_gap > _PADDING_VARIANCE_ALARM
    return Cause(
        "padding_in_statistics",
        "warning" if is_far else "info",
        padding.layer,
        f"{padding.share:.0%} of the positions in the training batches are padding, and layer "
        f"{padding.layer} counts them in its statistics. They move its mean by {padding.mean_gap:.2f} "
        f"standard deviations and its variance by a factor of {math.exp(padding.variance_gap):,.1f}, by "
        "more or less from batch to batch. The network was trained around that, so only training again "
        "shows what it cost.",
        padding.model_dump(exclude={"layer"}),
        [
            Advice(
                "Give the norm only the real positions, as in norm(x[mask]), batch samples of similar "
                "length, or use LayerNorm."
            )
        ],
    )


def padding_in_own_statistics(measured: Measurements) -> Cause | None:
    padding = measured.sample_padding
    if padding is None or not padding.output_change > _OUTPUT_CHANGE_OF_NOTE:
        return None
    # A model that was trained with padding does worse without it, and one trained without does worse with it.
    costs = filter(None, (cost_of(measured, "running", "unpadded"), cost_of(measured, "unpadded", "running")))
    cost = next((each for each in costs if each.exceeds(NOTABLE) and measured.has_labels), None)
    scores = ""
    if "unpadded" in measured.scores and measured.has_labels:
        scores = f" It scores {measured.show('running')} padded, and {measured.show('unpadded')} unpadded."
    return Cause(
        "padding_in_statistics",
        cost.severity if cost else "warning" if padding.output_change > _OUTPUT_CHANGE_ALARM else "info",
        padding.layer,
        f"Layer {padding.layer} counts a sample's padding in its statistics, so the result depends on the "
        f"longest sample in the batch. For one that is {padding.share:.0%} padding, cutting that off changes "
        f"the layer's output by {padding.layer_change:.0%}, and the model's by {padding.output_change:.0%}."
        f"{scores}",
        padding.model_dump(exclude={"layer"}) | (cost.evidence if cost else {}),
        [
            Advice(
                "Run samples one at a time or with others of their length, or train with a norm that takes "
                "the mask or covers each position alone."
            )
        ],
    )


RULES = [
    too_few_values,
    eps_outweighs_variance,
    future_leak,
    padding_in_running_statistics,
    padding_in_own_statistics,
]
