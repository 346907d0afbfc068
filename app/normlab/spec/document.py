"""From a file's bytes to plain data that JSON, a database and torch can all hold."""

import json
import math
import re
from typing import Any

from pydantic import JsonValue

from normlab.errors import Invalid, TooLarge
from normlab.limits import Limits, setting_name
from normlab.spec.short_names import shorten
from normlab.spec.yaml_reader import check_depth, read_yaml

Document = dict[str, Any]

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def read_document(content: bytes, limits: Limits) -> Document:
    """Reads a spec in YAML or JSON."""
    if len(content) > limits.max_spec_bytes:
        raise TooLarge(f"a spec may have {limits.max_spec_bytes:,} bytes ({setting_name('max_spec_bytes')})")
    text = decode_spec(content)
    try:
        document = json.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError):
        document = read_yaml(text, limits)
    return clean_document(document, limits)


def decode_spec(content: bytes) -> str:
    try:
        # A spec that was copied from a web page has no-break spaces.
        return content.decode(json.detect_encoding(content)).replace("\xa0", " ")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Invalid.at("", f"line {line} is not UTF-8; save the spec as UTF-8") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Document:
    mapping: Document = {}
    for key, value in pairs:
        if key in mapping:
            raise Invalid.at("", f"the key {shorten(ascii(key))} is given twice; keep one")
        mapping[key] = value
    return mapping


def clean_document(document: object, limits: Limits) -> Document:
    """A copy with keys in lower case and non-finite numbers as text. Refuses what cannot be stored."""
    cleaned = _clean(document, (), limits)
    if not isinstance(cleaned, dict):
        raise Invalid.at("", "a spec is a mapping with at least the keys dataset and network")
    return cleaned


def _clean(value: object, path: tuple[str, ...], limits: Limits) -> JsonValue:
    check_depth(len(path), limits)
    match value:
        case dict():
            return _clean_mapping(value, path, limits)
        case list() | tuple():
            return [_clean(item, (*path, str(index)), limits) for index, item in enumerate(value)]
        case str() if _UNSTORABLE.search(value):
            raise _refusal(path, "has a NUL character or half of a surrogate pair; remove it")
        case int() if abs(value) >= 2**63:
            raise _refusal(path, "is too large for a 64-bit integer")
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | str() | int() | float():
            return value
    raise _refusal(path, f"must be plain data, not a {type(value).__name__}")


def _clean_mapping(mapping: dict[Any, Any], path: tuple[str, ...], limits: Limits) -> Document:
    cleaned: Document = {}
    for spelled, value in mapping.items():
        key = str(_clean(spelled, path, limits)).strip().lower()
        if key in cleaned:
            raise _refusal((*path, key), "is given twice; keep one")
        cleaned[key] = _clean(value, (*path, key), limits)
    return cleaned


def _refusal(path: tuple[str, ...], message: str) -> Invalid:
    return Invalid.at(".".join(map(shorten, path)), message)
