"""Which combinations of a sweep's values are trained."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from pydantic import JsonValue

from normlab.errors import Invalid
from normlab.spec.short_names import shorten

Sweep = Mapping[str, Sequence[JsonValue]]


def count_combinations(sweep: Sweep, one_at_a_time: Collection[str]) -> int:
    for path in one_at_a_time:
        if path not in sweep:
            raise Invalid.at("one_at_a_time", f"{shorten(path)} is not swept; list its values under sweep")
    changes = sum(len(sweep[path]) - 1 for path in set(one_at_a_time))
    return (1 + changes) * math.prod(
        len(values) for path, values in sweep.items() if path not in one_at_a_time
    )


def combinations(sweep: Sweep, one_at_a_time: Collection[str]) -> Iterator[dict[str, JsonValue]]:
    """All of them, but that no two paths of `one_at_a_time` leave their first values together."""
    usual = {path: values[:1] if path in one_at_a_time else values for path, values in sweep.items()}
    changed = (usual | {path: values[1:]} for path, values in sweep.items() if path in one_at_a_time)
    for grid in (usual, *changed):
        for values in itertools.product(*grid.values()):
            yield dict(zip(grid, values, strict=True))
