"""Which of several tied variants to use. Their scores differ by luck, so those decide last."""

from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import JsonValue

from normlab.comparison.points import SummaryItem
from normlab.comparison.roles import norm_type
from normlab.spec.input_norms import INPUT_NORM_PLACE
from normlab.spec.norms import NORMS, BaseNorm

Reason = Literal["health", "simplicity", "memory", "score"]


def break_tie(tied: Mapping[int, SummaryItem]) -> tuple[int, list[Reason]]:
    """The key of the one to use, and what narrowed the choice down to it, in order."""
    left = list(tied)
    reasons: list[Reason] = []
    for reason, cost in _COSTS.items():
        least = min(cost(tied[key]) for key in left)
        if len(kept := [key for key in left if cost(tied[key]) == least]) < len(left):
            left = kept
            reasons.append(reason)
    return left[0], reasons


def _ill_health(item: SummaryItem) -> float:
    return 3 if item.failed else {"error": 2, "warning": 1}.get(item.health or "", 0)


def _complexity(item: SummaryItem) -> float:
    """Raw inputs are no simplification, since the model then depends on the data's units."""
    return sum(
        value == "none" if path == INPUT_NORM_PLACE else _norm_complexity(value)
        for path, value in item.parameters.items()
    )


def _norm_complexity(value: JsonValue) -> int:
    """A value that is no known norm counts as the most complex, so other parameters add the same to all."""
    is_frozen = isinstance(value, dict) and value.get("frozen")
    return 1 if is_frozen else NORMS.get(norm_type(value) or "", BaseNorm).complexity


# Speed is left out: it depends on what else the machine was doing.
_COSTS: dict[Reason, Callable[[SummaryItem], float]] = {
    "health": _ill_health,
    "simplicity": _complexity,
    "memory": lambda item: item.activation_bytes or float("inf"),
    "score": lambda item: item.rank or 0,
}
