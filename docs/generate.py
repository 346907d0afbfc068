"""Writes the reference tables of the manual from the code: `python docs/generate.py`.

A page's own text comes first. What follows the marker is replaced.
"""

import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from normlab import Client
from normlab.cli import app
from normlab.limits import Limits, setting_name
from normlab.settings import Settings
from normlab.spec import Network, Spec
from normlab.spec.base import SpecModel, models_in, tag_of
from normlab.spec.norms import BaseNorm
from normlab.spec.script import ScriptSpec

DOCS = Path(__file__).parent
MARKER = "<!-- The rest is written by docs/generate.py. -->"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |"
        for line in lines
    )


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    if isinstance(field.default, BaseModel):
        return f"`{field.default.type}`" if hasattr(field.default, "type") else ""
    return "`" + json.dumps(to_jsonable_python(field.default)).replace('"', "") + "`"


def values_of(schema: dict[str, Any]) -> str:
    """What a field's JSON Schema allows, in a few words."""
    if "anyOf" in schema:
        return " or ".join(values_of(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "discriminator" in schema:
        tags = schema["discriminator"]["mapping"]
        return ", ".join(f"`{tag}`" for tag in tags) if len(tags) < 4 else "a type below"
    if schema.get("type") == "array":
        return f"list, each {values_of(schema.get('items') or schema['prefixItems'][0])}"
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = [f"{sign} {schema[key]:,g}" for key, sign in signs.items() if abs(schema.get(key, 1e9)) < 1e9]
    kind = {"object": "mapping", "string": "text"}.get(kind := schema.get("type", "object"), kind)
    return f"{kind} {', '.join(bounds)}".strip()


def model_section(title: str, model: type[SpecModel], hidden: Sequence[str] = ()) -> Iterator[str]:
    schemas = model.model_json_schema()
    properties = schemas.get("$defs", {}).get(model.__name__, schemas)["properties"]
    rows = [
        (f"`{name}`", values_of(properties[name]), default_of(field), field.description or "")
        for name, field in model.model_fields.items()
        if name not in hidden
    ]
    yield title
    yield inspect.getdoc(model) or ""
    if rows:
        yield table(("Field", "Values", "Default", "Meaning"), rows)


def nested_sections(model: type[SpecModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        # Norms and layers have chapters of their own.
        for inner in models_in(field.annotation) if name not in ("norm", "layers") else ():
            tag = f": {tag_of(inner)}" if "type" in inner.model_fields else ""
            yield from model_section(f"### `{prefix}{name}{tag}`", inner, hidden=["type"])
            yield from nested_sections(inner, f"{prefix}{name}.")


def spec_reference() -> Iterator[str]:
    yield from model_section("## Fields", Spec)
    yield from nested_sections(Spec, "")
    layers = models_in(Network.model_fields["layers"].annotation)
    for title, is_norm in (("## Normalization layers", True), ("## Other layers", False)):
        yield title
        for layer in layers:
            if issubclass(layer, BaseNorm) == is_norm:
                yield from model_section(f"### `{tag_of(layer)}`", layer, hidden=["type", "name"])
    yield "## A script's spec"
    yield f"{inspect.getdoc(ScriptSpec)} It has no `dataset`, `network`, `training` or `checkpoints`."
    for name in ("script", "resources"):
        (model,) = models_in(ScriptSpec.model_fields[name].annotation)
        yield from model_section(f"### A script's `{name}`", model)


def command_sections(command: Any, words: str) -> Iterator[str]:
    for name, inner in getattr(command, "commands", {}).items():
        if hasattr(inner, "commands"):
            yield from command_sections(inner, f"{words} {name}")
            continue
        arguments = [each for each in inner.params if each.param_type_name == "argument"]
        yield f"### `{' '.join([words, name, *map(spelling_of, arguments)])}`"
        yield inner.help
        described = [each for each in inner.params if each.help or each not in arguments]
        if rows := [(f"`{spelling_of(each)}`", meaning_of(each)) for each in described]:
            yield table(("Argument", "Meaning"), rows)


def spelling_of(parameter: Any) -> str:
    if parameter.param_type_name == "option":
        return ", ".join([*parameter.opts, *parameter.secondary_opts])
    return str(parameter.metavar or parameter.name.upper())


def meaning_of(parameter: Any) -> str:
    has_default = parameter.default is not None and not isinstance(parameter.default, bool)
    return (parameter.help or "") + (f" Default: `{parameter.default}`." if has_default else "")


def cli_reference() -> Iterator[str]:
    yield "## Commands"
    yield from command_sections(typer.main.get_command(app), "normlab")


def client_reference() -> Iterator[str]:
    methods = {
        name: each
        for part in Client.__mro__
        for name, each in vars(part).items()
        if inspect.isfunction(each) and name[0] != "_"
    }
    yield "## Methods"
    yield table(
        ("Method", "What it does"), [(f"`{call_of(each)}`", each.__doc__ or "") for each in methods.values()]
    )


def call_of(method: Any) -> str:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    plain = inspect.Signature([each.replace(annotation=inspect.Parameter.empty) for each in parameters])
    return f"{method.__name__}{plain}"


def settings_reference() -> Iterator[str]:
    for title, is_limit in (("## The service", False), ("## Limits", True)):
        rows = [
            (f"`{setting_name(name)}`", default_of(field), field.description or "")
            for name, field in Settings.model_fields.items()
            if (name in Limits.model_fields) == is_limit
        ]
        yield title
        yield table(("Variable", "Default", "Meaning"), rows)


REFERENCES = {
    "spec.md": spec_reference,
    "cli.md": cli_reference,
    "client.md": client_reference,
    "settings.md": settings_reference,
}


def render(page: str) -> str:
    introduction = (DOCS / page).read_text(encoding="utf-8").partition(MARKER)[0]
    return "\n\n".join([introduction.rstrip(), MARKER, *REFERENCES[page]()]) + "\n"


if __name__ == "__main__":
    for page in REFERENCES:
        (DOCS / page).write_text(render(page), encoding="utf-8")
