"""A user's hyperparameters as JSON that may be stored: without credentials, and within the limits."""

import dataclasses
import hashlib
import json
import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from pydantic import JsonValue
from pydantic_core import from_json, to_json

from normlab.client.redaction import Redactor
from normlab.errors import Invalid
from normlab.schema.events import MAX_PARAMETERS_BYTES
from normlab.schema.tags import MAX_NAME_LENGTH

DEEPEST = 12
LARGEST_ARRAY = 100_000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def storable_parameters(parameters: Any, redactor: Redactor) -> dict[str, JsonValue]:
    stated = _as_json({} if parameters is None else parameters, ())
    if not isinstance(stated, dict):
        raise Invalid.at("parameters", 'must map names to values, as in {"lr": 0.1}')
    redacted = redactor.value(stated)
    assert isinstance(redacted, dict)
    return _within_limit({_as_name(name): value for name, value in redacted.items()})


def _as_json(value: Any, holders: tuple[int, ...]) -> JsonValue:
    """A path, a dtype or any other object becomes its text."""
    if id(value) in holders or len(holders) > DEEPEST:
        return f"<{type(value).__name__}>"
    holders = (*holders, id(value))
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}

    if isinstance(value, Mapping):
        return {_as_key(key): _as_json(item, holders) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((_as_json(item, holders) for item in value), key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_as_json(item, holders) for item in value]
    try:
        # Serializing an iterator would use it up.
        written = to_json(
            _plain(value) if hasattr(value, "__next__") else value, inf_nan_mode="strings", fallback=_plain
        )
    except ValueError:
        return ascii(value)
    stated: JsonValue = from_json(written)
    return stated


def _plain(value: Any) -> object:
    # The text of a function, a class or a plain object has its address, which differs from seed to seed.
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= LARGEST_ARRAY:
        return value.tolist()
    return _ADDRESS.sub("", str(value))


def _as_key(key: Any) -> str:
    stated = _as_json(key, ())
    return stated if isinstance(stated, str) else json.dumps(stated)


def _as_name(key: str) -> str:
    name = key.strip() if key.isprintable() and key.strip() else ascii(key)
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH // 2]}… {_summary(key)}"


def _within_limit(parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """The largest values give way to their size and hash, which still tell variants apart."""
    sizes = {name: _size(value) for name, value in parameters.items()}
    excess = _size(parameters) - MAX_PARAMETERS_BYTES
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if excess > 0 and (saved := sizes[name] - _size(summary := _summary(parameters[name]))) > 0:
            parameters[name], excess = summary, excess - saved
    if excess <= 0:
        return parameters
    names = list(parameters)
    kept, rest = names[: len(names) // 2], names[len(names) // 2 :]
    left_out = _summary({name: parameters[name] for name in rest})
    return _within_limit({name: parameters[name] for name in kept} | {"further parameters": left_out})


def _size(value: JsonValue) -> int:
    return len(json.dumps(value))


def _summary(value: JsonValue) -> str:
    written = json.dumps(value, sort_keys=True).encode()
    return f"<{len(written):,} bytes, SHA-256 {hashlib.sha256(written).hexdigest()[:12]}>"
