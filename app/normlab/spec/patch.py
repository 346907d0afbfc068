"""Assignment by dotted paths, for sweep points and reruns."""

import itertools
from collections.abc import Mapping
from typing import Any

from normlab.errors import Invalid
from normlab.spec.document import Document
from normlab.spec.short_names import label_value, shorten

_ALTERNATIVES = [("steps", "epochs"), ("decay", "momentum"), ("layers", "preset", "pretrained")]
_EXCLUDES = {key: [other for other in keys if other != key] for keys in _ALTERNATIVES for key in keys}
_MAX_PARTS = 50


def apply_patch(document: Document, patch: Mapping[str, Any]) -> Document:
    """A document with each path set to its value, or unset for null. The original is left as it is.

    Setting one of `steps` and `epochs` unsets the other. So it is with `decay` and `momentum`, and with
    `layers`, `preset` and `pretrained`.
    """
    # Shorter paths first, so that `network.norm` does not undo `network.norm.eps`.
    paths = sorted(patch, key=lambda path: path.count("."))
    # Items leave a list last, and from its end, so that every index means what it did in the original.
    removals = {path for path in paths if patch[path] is None and path.rpartition(".")[2].isdecimal()}
    for path in [
        *(path for path in paths if path not in removals),
        *sorted(removals, key=_depth_and_index)[::-1],
    ]:
        place = shorten(path.encode(errors="backslashreplace").decode(), 200)
        parts = path.strip().lower().split(".")
        if not all(parts) or len(parts) > _MAX_PARTS:
            raise Invalid.at(place, "is not a dotted path, such as training.batch_size")
        document = _assign(document, parts, patch[path], place)
    return document


def patch_experiment(document: Document, patch: Mapping[str, Any]) -> Document:
    """As `apply_patch`, but a path that is set is no longer swept or tuned."""
    document = dict(document)
    for key, name in (("sweep", "sweep"), ("tune", "search")):
        if not isinstance(varied := document.get(key), dict):
            continue
        document[key] = {path: values for path, values in varied.items() if path not in patch}
        for other, path in itertools.product(document[key], patch):
            if overrides(other, path):
                message = f"the {name} over {other} would undo it; set {other} too, or edit the {name}"
                raise Invalid.at(path, message)
    if document.get("tune") == {}:
        document.pop("trials", None)
    document = apply_patch(document, patch)
    apart, swept = document.get("one_at_a_time"), document.get("sweep", {})
    if isinstance(apart, list) and isinstance(swept, dict) and "one_at_a_time" not in patch:
        document["one_at_a_time"] = [path for path in apart if path in list(swept)]
    return document


def overrides(later: str, earlier: str) -> bool:
    """Whether assigning to `later` undoes an assignment to `earlier`."""
    *parent, last = later.strip().lower().split(".")
    undone = earlier.strip().lower().split(".")[: len(parent) + 1]
    return any(undone == [*parent, key] for key in (last, *_EXCLUDES.get(last, ())))


def _depth_and_index(path: str) -> tuple[int, str]:
    return path.count("."), path.rpartition(".")[2].zfill(20)


def _assign(node: Any, parts: list[str], value: Any, place: str) -> Any:
    """Copies the containers along the path, and shares the rest."""
    part, rest = parts[0], parts[1:]
    if isinstance(node, list):
        if part not in map(str, range(len(node))):
            raise Invalid.at(place, f"the list has no such item; its indices run from 0 to {len(node) - 1}")
        index = int(part)
        item = _assign(node[index], rest, value, place) if rest else value
        return [*node[:index], *([] if item is None else [item]), *node[index + 1 :]]
    if node is None and value is None:
        return None
    if node is None and part.isdecimal():
        raise Invalid.at(place, "the spec has no list here to index; set the whole list")
    mapping = _as_mapping(node, place)
    item = _assign(mapping.get(part), rest, value, place) if rest else value
    if item is None:
        mapping.pop(part, None)
        # A canonical spec has a null for the alternative, which would stand in the way of its default.
        unset = [other for other in _EXCLUDES.get(part, ()) if mapping.get(other) is None]
    else:
        mapping[part] = item
        unset = [] if rest else _EXCLUDES.get(part, [])
    return {key: kept for key, kept in mapping.items() if key not in unset}


def _as_mapping(node: Any, place: str) -> Document:
    if isinstance(node, str):
        return {"type": node}
    if node is None or isinstance(node, dict):
        return dict(node or {})
    raise Invalid.at(place, f"goes through {label_value(node)}, which has no keys; shorten the path")
