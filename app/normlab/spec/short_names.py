"""Short names for the values of a sweep."""

import json
from collections.abc import Mapping

from pydantic import JsonValue


def label_value(value: JsonValue) -> str:
    """`{type: group_norm, groups: 4}` is "group_norm(groups=4)"."""
    if isinstance(value, dict):
        options = ", ".join(f"{key}={label_value(item)}" for key, item in value.items() if key != "type")
        if "type" not in value:
            return f"({options})" if options else "{}"
        return f"{value['type']}({options})" if options else str(value["type"])
    if isinstance(value, list):
        return f"[{', '.join(map(label_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def label_point(parameters: Mapping[str, JsonValue]) -> str:
    """Such as "norm=group_norm(groups=4), batch_size=8". A path is whole only where its end would not do."""
    ends = [path.rpartition(".")[2] for path in parameters]
    names = [
        end if ends.count(end) == 1 and end != "type" and not end.isdecimal() else path
        for path, end in zip(parameters, ends, strict=True)
    ]
    return ", ".join(
        f"{name}={label_value(value)}" for name, value in zip(names, parameters.values(), strict=True)
    )


def shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
