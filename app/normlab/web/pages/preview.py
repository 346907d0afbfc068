"""Checks a spec as it is typed, and finds the line of each fault."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import yaml

from normlab.errors import Fault, Invalid, TooLarge
from normlab.service import experiments
from normlab.service.context import Service
from normlab.spec import ExperimentPlan, read_document
from normlab.spec.document import decode_spec
from normlab.spec.sweep_faults import written_at


@dataclass(frozen=True)
class Remark:
    fault: Fault
    line: int | None


@dataclass(frozen=True)
class Preview:
    plan: ExperimentPlan | None
    errors: list[Remark] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)


def preview_of(service: Service, content: bytes) -> Preview:
    try:
        document = read_document(content, service.settings)
    except (Invalid, TooLarge) as error:
        named = re.match(r"line ([0-9]+)", str(error))
        return Preview(None, [Remark(Fault(place="", message=str(error)), int(named[1]) if named else None)])
    try:
        plan = experiments.plan(service, document)
    except Invalid as error:
        return Preview(None, errors=_located(error.faults, content))
    return Preview(plan, warnings=_located(plan.warnings, content))


def _located(faults: list[Fault], content: bytes) -> list[Remark]:
    root = None
    with suppress(yaml.YAMLError):  # JSON that is indented with tabs is not YAML.
        root = yaml.compose(decode_spec(content), yaml.CSafeLoader) if faults else None
    return [Remark(fault, _line_of(written_at(fault), root) if root else None) for fault in faults]


def _line_of(place: str, root: yaml.Node) -> int | None:
    """The line of a dotted path or, if the text does not spell it out, of the nearest part around it."""
    line, node, rest = None, root, f"{place}."
    # A key may hold dots itself, as those under `sweep` do, and be the start of another.
    while found := [entry for entry in _entries(node) if rest.startswith(f"{entry[0]}.")]:
        key, start, node = max(found, key=lambda entry: len(entry[0]))
        line, rest = start.start_mark.line + 1, rest.removeprefix(f"{key}.")
    return line


def _entries(node: yaml.Node) -> list[tuple[str, yaml.Node, yaml.Node]]:
    """Each child's name, the node at which it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        return [(key.value.strip().lower(), key, value) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [(str(index), item, item) for index, item in enumerate(node.value)]
    return []
