"""The public interface as sets of lines, so that what a release had can be subtracted from what is here."""

import importlib
import inspect

import typer

from normlab.cli import app
from normlab.limits import setting_name
from normlab.settings import Settings

PUBLIC_MODULES = ["normlab", "normlab.errors", "normlab_kernels", "normlab_workers.training"]
JSON_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}


def public_names():
    settings = {f"setting {setting_name(name)}" for name in Settings.model_fields}
    return {*_python_names(), *_commands(typer.main.get_command(app), "command normlab"), *settings}


def _python_names():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield from call_names(path, value)
            yield from member_names(path, value)


def member_names(path, value):
    for member, each in _own_members(value):
        yield from call_names(f"{path}.{member}", each)


def _own_members(value):
    """Those that normlab defines, and not those inherited from PyTorch or pydantic."""
    for owner in getattr(value, "__mro__", ()):
        if owner.__module__.startswith("normlab"):
            yield from ((name, each) for name, each in vars(owner).items() if _is_public(name, each))


def _is_public(name, member):
    return name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property))


def call_names(path, value):
    yield path
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function):
        return
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{path}({each.name}{default})" + (f" at {place}" if each.kind < each.KEYWORD_ONLY else "")
    yield f"{path} needs {[each.name for each in parameters if _is_required(each)]}"


def _is_required(parameter):
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _commands(command, words):
    yield f"{words} needs {[each.name for each in command.params if each.required]}"
    for each in command.params:
        yield from (f"{words} {flag}" for flag in [*each.opts, *each.secondary_opts])
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{words} {name}")


def api_names(document):
    """Each route's parameters and fields by their path, whatever the schemas are called."""
    schemas = document["components"]["schemas"]
    names = set()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route, parameters = f"{method.upper()} {path}", operation.get("parameters", [])
            names.add(f"{route} is called {operation['operationId']}")
            names.add(f"{route} needs {sorted(each['name'] for each in parameters if each.get('required'))}")
            for each in parameters:
                names.update(_fields(f"{route} ?{each['name']}", each["schema"], schemas, is_input=True))
            bodies = {"takes": operation.get("requestBody", {}), **operation["responses"]}
            for status, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    place = f"{route} {status} {media_type} "
                    names.update(_fields(place, content.get("schema", {}), schemas, status == "takes"))
    return names


def _fields(place, schema, schemas, is_input, within=()):
    if reference := schema.get("$ref"):
        if reference not in within:
            yield from _fields(
                place, schemas[reference.split("/")[-1]], schemas, is_input, (*within, reference)
            )
        return
    if tag := schema.get("properties", {}).get("type", {}).get("const"):
        place += f"<{tag}>"
    if "type" in schema:
        yield from (f"{place}: {value}" for value in [schema["type"], *schema.get("enum", [])])
    if is_input and "default" in schema and not isinstance(schema["default"], dict):
        yield f"{place} = {schema['default']}"
    if is_input and "properties" in schema:
        yield f"{place} needs {sorted(schema.get('required', []))}"
    inner = [(f"{place}.{name}", each) for name, each in schema.get("properties", {}).items()]
    inner += [(f"{place}[]", schema.get(key)) for key in ("items", "additionalProperties")]
    inner += [(f"{place}[{index}]", each) for index, each in enumerate(schema.get("prefixItems", []))]
    inner = [(inner_place, each) for inner_place, each in inner if isinstance(each, dict)]
    if not is_input:
        # A program that reads an answer also relies on what a field cannot be.
        for inner_place, each in inner:
            yield from (f"{inner_place} is never {kind}" for kind in JSON_TYPES - _types(each, schemas))
    for inner_place, each in inner + [(place, each) for each in _alternatives(schema)]:
        yield from _fields(inner_place, each, schemas, is_input, within)


def _alternatives(schema):
    return [*schema.get("anyOf", []), *schema.get("oneOf", [])]


def _types(schema, schemas):
    if reference := schema.get("$ref"):
        return _types(schemas[reference.split("/")[-1]], schemas)
    if alternatives := _alternatives(schema):
        return set().union(*(_types(each, schemas) for each in alternatives))
    return {schema["type"]} if "type" in schema else JSON_TYPES
