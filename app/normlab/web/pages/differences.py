"""Where several specs differ."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from normlab.spec import label_value
from normlab.spec.base import SpecModel
from normlab.spec.writing import without_defaults
from normlab.web.pages.formats import MISSING

Row = tuple[str, list[str]]


def differences(parts: Sequence[Any], path: str = "") -> Iterator[Row]:
    """Each dotted path at which the specs differ, with every spec's value there."""
    if _are_equal(parts):
        return
    given = [part for part in parts if part is not None]
    if _are_equal(given):
        yield path, [_label(part) for part in parts]
    elif all(isinstance(part, SpecModel) for part in given):
        yield from _of_models(parts, given, path)
    elif all(isinstance(part, list) and all(isinstance(item, SpecModel) for item in part) for part in given):
        yield from _of_layers(parts, given, path)
    else:
        yield path, [_label(part) for part in parts]


def _of_models(parts: Sequence[Any], models: list[SpecModel], path: str) -> Iterator[Row]:
    if _are_equal([type(model) for model in models]):
        for name in type(models[0]).model_fields:
            yield from differences(
                [part and getattr(part, name) for part in parts], f"{path}.{name}".lstrip(".")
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

    def label(model: SpecModel) -> str:
        shown = {name: without_defaults(value) for name, value in model if name in differing}
        return label_value(shown | without_defaults(model))

    yield path, [label(part) if part else MISSING for part in parts]


def _of_layers(parts: Sequence[Any], lists: list[list[SpecModel]], path: str) -> Iterator[Row]:
    """Lists of different lengths are told apart by what lies between the layers that they share."""
    if _are_equal([len(layers) for layers in lists]):
        for index in range(len(lists[0])):
            yield from differences([part and part[index] for part in parts], f"{path}.{index}")
        return
    start = _shared_length(lists)
    end = _shared_length(layers[start:][::-1] for layers in lists)
    middles: list[Any] = [part[start : len(part) - end] if part else [] for part in parts]
    yield f"{path}.{start}", [", ".join(map(_label, middle)) or MISSING for middle in middles]


def _shared_length(lists: Iterable[list[SpecModel]]) -> int:
    return sum(1 for _ in takewhile(_are_equal, zip(*lists, strict=False)))


def _are_equal(parts: Sequence[Any]) -> bool:
    return all(part == parts[0] for part in parts)


def _label(part: object) -> str:
    return MISSING if part is None else label_value(without_defaults(part))
