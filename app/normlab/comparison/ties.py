"""Which of several tied variants to use. Scores that are close differ by luck, so those decide last."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from pydantic import JsonValue

from normlab.comparison.learning_rates import RateRange
from normlab.comparison.points import SummaryItem
from normlab.comparison.roles import norm_type
from normlab.spec.input_norms import INPUT_NORM_PLACE
from normlab.spec.norms import NORMS, BaseNorm

Reason = Literal["health", "closeness", "learning_rates", "simplicity", "memory", "score"]


# Each rate has one seed, so a smaller difference between two ranges may be luck.
_FAR_NARROWER = 9


def break_tie(
    tied: Mapping[int, SummaryItem], ranges: Mapping[int, RateRange | None], trailing: Collection[int]
) -> tuple[int, list[Reason]]:
    """The key of the one to use, and what narrowed the choice down to it, in order."""
    left = list(tied)
    reasons: list[Reason] = []
    widths = {key: rates.width for key in tied if (rates := ranges[key])}
    widest = max(widths.values(), default=0)
    # Speed is left out: it depends on what else the machine was doing.
    costs: dict[Reason, Callable[[int], float]] = {
        "health": lambda key: _ill_health(tied[key]),
        "closeness": lambda key: key in trailing,
        "learning_rates": lambda key: key in widths and _FAR_NARROWER * widths[key] < widest,
        "simplicity": lambda key: _complexity(tied[key]),
        "memory": lambda key: tied[key].activation_bytes or math.inf,
        "score": lambda key: tied[key].rank or 0,
    }
    for reason, cost in costs.items():
        least = min(map(cost, left))
        if len(kept := [key for key in left if cost(key) == least]) < len(left):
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
