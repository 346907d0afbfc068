"""Where several specs differ, or several tracked runs' parameters."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from normlab.spec import label_value
from normlab.spec.base import SpecModel
from normlab.spec.writing import without_defaults
from normlab.web.pages.formats import MISSING

Row = tuple[str, list[str]]

# A field that a spec does not have at all, which is not the same as one that is null.
_ABSENT: Any = object()
# A script may log a number after it has been through float32.
_FLOAT32_ERROR = 2**-23


def differences(parts: Sequence[Any], path: str = "") -> Iterator[Row]:
    """Each dotted path at which the specs differ, with every spec's value there."""
    if _are_equal(parts):
        return
    given = [part for part in parts if part is not None and part is not _ABSENT]
    if _are_equal(given):
        yield path, [_label(part) for part in parts]
    elif all(isinstance(part, SpecModel) for part in given):
        yield from _of_models(parts, given, path)
    elif all(isinstance(part, list) and all(isinstance(item, SpecModel) for item in part) for part in given):
        yield from _of_layers(parts, given, path)
    else:
        yield path, [_label(part) for part in parts]


def parameter_differences(parameters: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
    stated = [dict(_leaves(each)) for each in parameters]
    for path in dict.fromkeys(path for each in stated for path in each):
        values = [each.get(path, _ABSENT) for each in stated]
        if not all(_is_same_parameter(value, values[0]) for value in values):
            labels = list(map(_label, values))
            if _are_equal(labels):  # Such as "null" and null.
                labels = [MISSING if value is _ABSENT else json.dumps(value) for value in values]
            yield path, labels


def _leaves(parameters: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in parameters.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _is_same_parameter(first: Any, second: Any) -> bool:
    kinds = {type(first), type(second)}
    if float in kinds and kinds <= {int, float}:
        return math.isclose(first, second, rel_tol=_FLOAT32_ERROR)
    return len(kinds) == 1 and bool(first == second)


def _of_models(parts: Sequence[Any], models: list[SpecModel], path: str) -> Iterator[Row]:
    if _are_equal([type(model) for model in models]):
        for name in type(models[0]).model_fields:
            yield from differences(
                [getattr(part, name, _ABSENT) for part in parts], f"{path}.{name}".lstrip(".")
            )
        return
    # Each type has its own defaults, so a field may differ although nobody wrote it.
    fields = [dict(model) for model in models]
    differing = {
        name
        for own in fields
        for name, value in own.items()
        if any(each.get(name, value) != value for each in fields)
    }

    equal = {name for name in fields[0] if all(name in each for each in fields)} - differing

    def label(model: SpecModel) -> str:
        shown = {name: without_defaults(value) for name, value in model if name in differing}
        written = {name: value for name, value in without_defaults(model).items() if name not in equal}
        return label_value(shown | written)

    yield path, [label(part) if isinstance(part, SpecModel) else _label(part) for part in parts]


def _of_layers(parts: Sequence[Any], lists: list[list[SpecModel]], path: str) -> Iterator[Row]:
    """Lists of different lengths are told apart by what lies between the layers that they share."""
    if _are_equal([len(layers) for layers in lists]):
        for index in range(len(lists[0])):
            layers = [part[index] if isinstance(part, list) else _ABSENT for part in parts]
            yield from differences(layers, f"{path}.{index}")
        return
    start = _shared_length(lists)
    end = _shared_length(layers[start:][::-1] for layers in lists)
    middles: list[Any] = [part[start : len(part) - end] if isinstance(part, list) else [] for part in parts]
    yield f"{path}.{start}", [", ".join(map(_label, middle)) or MISSING for middle in middles]


def _shared_length(lists: Iterable[list[SpecModel]]) -> int:
    return sum(1 for _ in takewhile(_are_equal, zip(*lists, strict=False)))


def _are_equal(parts: Sequence[Any]) -> bool:
    return all(part == parts[0] for part in parts)


def _label(part: object) -> str:
    if part is _ABSENT:
        return MISSING
    written = without_defaults(part)
    return "the defaults" if isinstance(part, SpecModel) and not written else label_value(written)
