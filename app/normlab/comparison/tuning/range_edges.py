"""What a finished search should warn of."""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import JsonValue

from normlab.comparison.tuning.trials import Trial
from normlab.errors import Fault
from normlab.spec import label_value
from normlab.spec.tuning import Range

# Shares of a range. The second applies where no trial went further out, since a sampler seldom hits an end.
_EDGE, _UNEXPLORED_EDGE = 0.1, 0.25


def search_warnings(
    space: Mapping[str, Range | list[JsonValue]], ranked: Sequence[Trial], point_label: str
) -> Iterator[Fault]:
    """`ranked` has the best trial first."""
    where = f" (at the sweep point {point_label})" if point_label else ""
    if ranked[0].score is None:
        message = f"no trial reached a score, so the runs take the values that lasted the longest{where}"
        yield Fault(place="tune", message=message)
        return
    for path, dimension in space.items():
        best, *others = (trial.values[path] for trial in ranked)
        has_widened = isinstance(dimension, Range) and dimension.widen
        if not has_widened and (side := edge_of(dimension, best, others)):
            yield Fault(
                place=f"tune.{path}",
                message=f"the best value, {label_value(best)}, is at the {side} edge of the search, "
                f"so a {side}er one may be better; widen it{where}",
            )


def edge_of(dimension: Range | list[JsonValue], best: JsonValue, others: list[JsonValue]) -> str | None:
    """Nothing lies below 0, and of two listed values the better is always at an edge."""
    if not isinstance(best, int | float):
        return None
    if isinstance(dimension, list):
        if len(numbers := _numbers(dimension)) < 3:
            return None
        return "high" if best == max(numbers) else "low" if best == min(numbers) != 0 else None
    position, tried = dimension.position_of(best), [best, *_numbers(others)]
    if 1 - position < (_UNEXPLORED_EDGE if best == max(tried) else _EDGE):
        return "high"
    if dimension.low and position < (_UNEXPLORED_EDGE if best == min(tried) else _EDGE):
        return "low"
    return None


def _numbers(values: list[JsonValue]) -> list[float]:
    return [value for value in values if isinstance(value, int | float)]
