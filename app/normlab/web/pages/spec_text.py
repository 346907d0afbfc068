"""Specs as people read and edit them: short YAML, the line of a place, and where two specs differ."""

from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from normlab.spec import label_value
from normlab.spec.base import SpecModel

LONGEST_INLINE_MAPPING = 64


class _Dumper(yaml.SafeDumper):
    """Writes short mappings and lists of plain values on one line, and indents the other lists."""

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        inline = _are_plain(mapping.values()) and len(str(mapping)) <= LONGEST_INLINE_MAPPING
        return super().represent_mapping(tag, mapping, inline)

    def represent_sequence(
        self, tag: str, sequence: Any, flow_style: bool | None = None
    ) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, _are_plain(sequence))

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _are_plain(values: Any) -> bool:
    return not any(isinstance(value, dict | list) for value in values)


def to_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def without_defaults(part: object) -> Any:
    """A spec or a part of one, as plain data with only what someone had to write."""
    if isinstance(part, list | tuple):
        return [without_defaults(item) for item in part]
    if isinstance(part, dict):
        return {key: without_defaults(value) for key, value in part.items()}
    if not isinstance(part, SpecModel):
        return part
    fields = type(part).model_fields
    written = {name: without_defaults(value) for name, value in part if value != fields[name].default}
    if "steps" in written:
        del written["epochs"]
    return {"type": dict(part)["type"], **written} if "type" in fields else written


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
