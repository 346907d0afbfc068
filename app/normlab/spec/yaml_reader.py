"""Builds data from PyYAML's events.

Its own loader would expand aliases and recurse without limit, keep the last of two equal keys in silence,
and follow YAML 1.1, where `1e-3` is text, `010` is 8 and `no` is false.
"""

import re
from typing import Any

import yaml

from normlab.errors import Invalid, TooLarge
from normlab.limits import Limits, setting_name
from normlab.spec.short_names import shorten

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NON_FINITE = {".inf", "+.inf", "-.inf", ".nan"}
_TEXT_KEYS = {"name", "dataset"}
# A layer sits this far below the top of a sweep; each residual block adds a list and a mapping.
_FIXED_DEPTH = 10


def check_depth(depth: int, limits: Limits) -> None:
    if depth > _FIXED_DEPTH + 2 * limits.max_nesting:
        raise _too_deep(limits)


def _too_deep(limits: Limits) -> Invalid:
    return Invalid.at("", f"a spec may nest {limits.max_nesting} deep ({setting_name('max_nesting')})")


def read_yaml(text: str, limits: Limits) -> Any:
    try:
        return _Reader(text, limits).read()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml's scanner reads ahead of the events.
            raise _too_deep(limits) from None
        raise Invalid.at("", _describe_syntax_error(error, text)) from None
    except yaml.reader.ReaderError as error:
        number = text.encode().count(b"\n", 0, error.position) + 1
        raise Invalid.at("", f"line {number} has a control character; remove it") from None


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    if comment := re.search(r"^[ \t]*//", text, re.MULTILINE):
        number = text.count("\n", 0, comment.start()) + 1
        return f"line {number}: a comment starts with #, not with //"
    mark = error.problem_mark
    assert mark is not None
    message = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    if line.strip():  # As a literal, which shows invisible characters.
        message += f", at {shorten(line.strip(' '))!r}"
    return message + ("; YAML is indented with spaces, not tabs" if "\t" in line else "")


class _Reader:
    def __init__(self, text: str, limits: Limits) -> None:
        self._events = yaml.parse(text, Loader=yaml.CSafeLoader)
        self._limits = limits
        self._anchors: dict[str | None, tuple[Any, int]] = {}
        self._size = 0

    def read(self) -> Any:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (found := self._node(event, depth=0)) is not None:
                if document is not None:
                    raise _refusal(event, "a second document starts here; a file holds one spec")
                document = found
        return document

    def _node(self, event: Any, depth: int, as_text: bool = False) -> Any:
        check_depth(depth, self._limits)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag is not None:
            raise _refusal(event, f"a spec is plain data; remove the tag {shorten(event.tag)}")
        start = self._size
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value) + 1
            value = event.value if event.style else _scalar(event.value, as_text)
        else:
            self._size += 1
            value = self._mapping(depth) if isinstance(event, yaml.MappingStartEvent) else self._list(depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._size - start
        return value

    def _alias(self, event: yaml.AliasEvent) -> Any:
        if event.anchor not in self._anchors:
            raise _refusal(event, f"*{shorten(str(event.anchor))} names no anchor that ends before it")
        value, size = self._anchors[event.anchor]
        self._size += size
        if self._size > self._limits.max_spec_bytes:
            raise TooLarge(
                f"with its aliases expanded, a spec may have {self._limits.max_spec_bytes:,} bytes "
                f"({setting_name('max_spec_bytes')})"
            )
        return value

    def _list(self, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, depth + 1, as_text=True)
            if not isinstance(key, str):
                raise _refusal(event, "a key must be text")
            if key in mapping:
                raise _refusal(event, f"the key '{shorten(key)}' is given twice; keep one")
            mapping[key] = self._node(next(self._events), depth + 1, as_text=key.lower() in _TEXT_KEYS)
        merged = mapping.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise _refusal(event, "<< merges mappings only")
            for key, value in source.items():
                mapping.setdefault(key, value)
        return mapping


def _scalar(text: str, as_text: bool) -> Any:
    word = text.lower()
    if as_text:
        return None if _WORDS.get(word, text) is None else text
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    return float(word.replace(".", "")) if word in _NON_FINITE else _WORDS.get(word, text)


def _refusal(event: Any, message: str) -> Invalid:
    return Invalid.at("", f"line {event.start_mark.line + 1}: {message}")
