"""Short names for the values of a sweep."""

import json
from collections.abc import Mapping

from pydantic import JsonValue


def label_value(value: JsonValue) -> str:
    """`{type: group_norm, groups: 4}` is "group_norm(groups=4)"."""
    if isinstance(value, dict):
        options = ", ".join(f"{key}={label_value(item)}" for key, item in value.items() if key != "type")
        if "type" not in value:
            return f"({options})"
        return f"{value['type']}({options})" if options else str(value["type"])
    if isinstance(value, list):
        return f"[{', '.join(map(label_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def label_point(parameters: Mapping[str, JsonValue]) -> str:
    return ", ".join(f"{path}={label_value(value)}" for path, value in parameters.items())


def shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
