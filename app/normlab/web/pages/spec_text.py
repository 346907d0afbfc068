"""Specs as people edit them: the line of a place, and where two specs differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from normlab.spec import label_value
from normlab.spec.base import SpecModel
from normlab.spec.writing import without_defaults


def differences(parts: Sequence[Any], path: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each dotted path at which the specs differ, with every spec's value there."""
    first = parts[0]
    if all(part == first for part in parts):
        return
    alike = all(type(part) is type(first) for part in parts)
    if alike and isinstance(first, SpecModel):
        for name in type(first).model_fields:
            yield from differences([getattr(part, name) for part in parts], f"{path}.{name}".lstrip("."))
    elif alike and path.endswith("layers") and all(len(part) == len(first) for part in parts):
        for index, layers in enumerate(zip(*parts, strict=True)):
            yield from differences(layers, f"{path}.{index}")
    else:
        yield path, [label_value(without_defaults(part)) for part in parts]


def line_of(place: str, root: yaml.Node) -> int | None:
    """The line of a dotted path or, if the text does not spell it out, of the nearest part around it."""
    line, node, rest = None, root, f"{place}."
    # A key may hold dots itself, as those under `sweep` do.
    while found := next((entry for entry in _entries(node) if rest.startswith(f"{entry[0]}.")), None):
        key, start, node = found
        line, rest = start.start_mark.line + 1, rest.removeprefix(f"{key}.")
    return line


def _entries(node: yaml.Node) -> list[tuple[str, yaml.Node, yaml.Node]]:
    """Each child's name, the node at which it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        return [(key.value.lower(), key, value) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [(str(index), item, item) for index, item in enumerate(node.value)]
    return []
