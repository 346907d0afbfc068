"""Values that half precision cannot hold."""

from typing import get_args

from normlab.diagnosis.costs import GRAVE, NOTABLE, Cost, cost_of
from normlab.diagnosis.measurements import CURES, Code, Limit, Measurements, Precision
from normlab.diagnosis.rules.remedies import Advice, Cause, layers_named, named

FLOAT16_MAX = 65_504
# All that the examination of a model finds by its values, which mean nothing once they have overflowed.
_ECHOES = frozenset(get_args(Code)) - {"random_in_eval", "batch_dependent", "future_leak", "differs_in_eval"}


def precision_loss(measured: Measurements) -> Cause | None:
    if (precision := measured.precision) is None:
        return None
    cost, limit = Cost(measured, "half", "float32"), precision.limit
    matters = cost.exceeds(NOTABLE) or precision.not_finite > 0
    if not (matters or limit):
        return None
    origin = _what_happens(limit, precision.dtype) if limit else "No single layer is to blame."
    broken = f" {precision.not_finite:.1%} of its outputs are NaN or infinite."
    is_running = not (limit and limit.kind == "error")
    after = f", both with {CURES[precision.after]}" if precision.after else ""
    outcome = cost.sentence(f"in float32{after}", f"in {precision.dtype}")
    is_grave = cost.exceeds(GRAVE) or precision.not_finite >= GRAVE
    is_cast_statistic = limit is not None and limit.kind == "running_variance"
    is_broken_as_it_came = precision.is_own and (is_cast_statistic or not precision.after)
    return Cause(
        "precision_loss",
        "error" if is_grave else "warning" if matters else "info",
        limit.layer if limit else None,
        f"{origin}{broken * (precision.not_finite > 0 and is_running)} "
        f"{outcome}{_with_kept_layers(measured, precision)}",
        {"not_finite": precision.not_finite, **({"value": limit.value} if limit else {}), **cost.evidence},
        [Advice(_advice(limit, precision))] if limit and matters else [],
        cure=precision.after,
        echoes=_ECHOES - {"did_not_learn"} if is_broken_as_it_came else frozenset(),
    )


def little_headroom(measured: Measurements) -> Cause | None:
    if (limit := measured.headroom) is None or limit.value <= FLOAT16_MAX:
        return None
    return Cause(
        "precision_loss",
        "info",
        limit.layer,
        f"This matters only in float16. {_what_happens(limit, 'float16')}",
        {"value": limit.value, "headroom": FLOAT16_MAX / limit.value},
        [Advice('normlab.diagnose(..., deploy="float16") measures the cost, and repairs it.')],
    )


def headroom_in_words(measured: Measurements) -> str:
    if (limit := measured.headroom) is None or not 0 < limit.value <= FLOAT16_MAX:
        return ""
    return (
        f"The largest value that a layer holds or gives is {_number(limit.value)}, in {named(limit.layer)}: "
        f"float16 has room for {_number(FLOAT16_MAX / limit.value)} times that."
    )


def _what_happens(limit: Limit, dtype: str) -> str:
    layer, value = named(limit.layer), _number(limit.value)
    too_large = f"and float16 ends at {FLOAT16_MAX:,}"
    return {
        "weights": f"A weight or buffer of {layer} is {value}, {too_large}.",
        "running_variance": f"The running variance of {layer} is {value}, {too_large}, so the cast makes it "
        "infinite.",
        "output": f"The output of {layer} reaches {value}, {too_large}.",
        "stream": f"The residual stream, or another sum in {layer}, reaches {value}, {too_large}.",
        "squares": f"The squares that {layer} takes of its input reach {value}, {too_large}.",
        "sum_of_squares": f"The squares that {layer} adds up reach {value} each, {too_large}.",
        "eps": f"The eps of {layer} is {value}, which {dtype} rounds to 0.",
        "underflow": f"The values or their squares in {layer} are at most {value}, and underflow in {dtype}.",
        "inside": f"In {dtype}, {layer} is the first to give NaN or infinity: a value inside it overflows, "
        "or a divisor rounds to 0.",
        "rounding": f"With the few digits of {dtype}, {layer} is the first whose values stray from "
        f"float32's, by {limit.value:.0%}.",
        "error": f"In {dtype}, {layer} fails: {limit.error.rstrip('.')}.",
    }[limit.kind]


def _with_kept_layers(measured: Measurements, precision: Precision) -> str:
    if not precision.kept or cost_of(measured, "half", "mixed") is None:
        return ""
    which = "the whole model" if precision.kept == [""] else layers_named(precision.kept)
    return f" With {which} kept in float32, it scores {measured.show('mixed')}."


def _advice(limit: Limit, precision: Precision) -> str:
    which = "those layers" if precision.kept[1:] else "that layer"
    match limit.kind:
        case "squares" | "sum_of_squares" | "underflow":
            return f"Compute {which} in float32, as in x.float(), and cast the result back."
        case "eps":
            return "Compute that layer in float32, or give it an eps of at least 1e-5."
        case "running_variance":
            return "Keep the norms in float32, or scale the inputs."
        case "rounding" | "error":
            return f"Keep {which} in float32."
        case _:
            return f"Keep {which} in float32" + (
                ", or use bfloat16." if precision.dtype == "float16" else "."
            )


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


RULES = [precision_loss, little_headroom]
