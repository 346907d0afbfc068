"""Specs as short YAML, and as JSON to submit."""

from typing import Any

import yaml

from normlab.spec.base import SpecModel
from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.presets import MLP
from normlab.spec.training import Training

LONGEST_INLINE_MAPPING = 64
# Stands in for the data, to learn which defaults a family may change. Even `mlp` changes some for a series.
_ANY_DATA = DataFacts(shape=(1,), features=(1,), classes=0, train_rows=1000, kind="series")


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
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=160)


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
    if isinstance(part, Spec):
        _write_other_defaults(part, written)
    return {"type": dict(part)["type"], **written} if "type" in fields else written


def _write_other_defaults(spec: Spec, written: dict[str, Any]) -> None:
    """Left out, these would get the network's own defaults instead of the usual ones."""
    network = spec.network
    names = list(network.preset.default_training(_ANY_DATA)) if network.preset else []
    if network.pretrained:
        names = ["optimizer"]
    if network.pretrained or (network.preset and network.preset.default_norm):
        written["network"]["norm"] = without_defaults(network.norm)
    if isinstance(network.preset, MLP):
        written["network"]["preset"]["hidden_channels"] = network.preset.hidden_channels
    for name, value in spec.training:
        if name in names and name != "steps":
            written.setdefault("training", {})[name] = without_defaults(value)


def as_given(spec: Spec) -> str:
    """Without what was not given, where the default depends on the data or on the first weights."""
    preset = spec.network.preset
    open_fields: dict[str, Any] = {
        "training": Training.model_fields.keys() - spec.training.model_fields_set,
        "network": dict.fromkeys({"norm", "freeze"} - spec.network.model_fields_set, True),
    }
    if preset:
        open_fields["network"]["preset"] = (
            type(preset).model_fields.keys() - preset.model_fields_set - {"type"}
        )
    return spec.model_dump_json(exclude=open_fields)
