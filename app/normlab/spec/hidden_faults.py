"""Finds the faults that a typing error would hide, in the document as it was probably meant."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from normlab.errors import MOST_FAULTS, Fault, Invalid
from normlab.spec.document import Document
from normlab.spec.faults import Correction, Malformed, corrections
from normlab.spec.patch import apply_patch
from normlab.spec.sweep_faults import DisplacedFault, is_within, written_at

# A misspelt section may hold a misspelt key, which may hold a faulty value.
_MOST_ROUNDS = 4
# What is checked of these depends on each of the others.
_INTERDEPENDENT = (
    ("network",),
    (
        "training.epochs",
        "training.steps",
        "training.batch_size",
        "training.drop_last",
        "training.warmup_steps",
    ),
)


def with_hidden_faults(refusal: Malformed, document: Document, plan: Callable[[Document], object]) -> Invalid:
    """`plan` has refused `document`. It gets corrected copies, until it has planned one."""
    found, guess = list(refusal.faults), _Guess(document)
    for _ in range(_MOST_ROUNDS):
        # From the end, so that a list's indices stay right.
        for correction in reversed(corrections(guess.document)):
            guess.apply(correction)
        try:
            plan(guess.document)
        except Invalid as further:
            known = {fault.place for fault in found}
            found += [
                guess.as_written(each)
                for each in further.faults
                if each.place not in known and guess.stands_by(each)
            ]
            if isinstance(further, Malformed):
                continue
        break
    return Invalid(found[:MOST_FAULTS])


class _Guess:
    def __init__(self, document: Document) -> None:
        # Through JSON, so that parts that a YAML alias made one are corrected apart.
        self.document: Document = json.loads(json.dumps(document))
        self._moved: list[tuple[str, str]] = []
        self._left_out: list[str] = []
        """The place of each value that could not be guessed, and that other faults may depend on."""

    def apply(self, correction: Correction) -> None:
        path, place = correction.path, ".".join(correction.path)
        if len(path) > 1 and path[0] in ("sweep", "tune"):  # Without its values, there are no runs to plan.
            return
        if correction.type:
            self._assign(f"{place}.type", correction.type)
            return
        value = self._remove(path)
        if correction.moves_to and _at(self.document, correction.moves_to) is None:
            self._assign(home := ".".join(correction.moves_to), value)
            self._moved.append((place, home))
        elif not correction.is_unknown_key or (path[0] == "network" and len(path) > 2):
            self._left_out.append(place)

    def stands_by(self, fault: Fault) -> bool:
        """Whether it is a fault of the original too, whatever the values left out were meant to be."""

        def depends_on(place: str) -> bool:
            is_named = place.rpartition(".")[2] in re.findall(r"\w+", fault.message)
            groups = [group for group in _INTERDEPENDENT if any(is_within(place, each) for each in group)]
            related = [place, *(each for group in groups for each in group)]
            return (
                is_named
                or is_within(place, fault.place)
                or any(is_within(fault.place, each) for each in related)
            )

        return not any(map(depends_on, self._left_out))

    def as_written(self, fault: Fault) -> Fault:
        written = written_at(fault)
        for typed, meant in reversed(self._moved):
            if is_within(written, meant):
                written = typed + written.removeprefix(meant)
        if written == fault.place:
            return fault
        return DisplacedFault(place=fault.place, message=fault.message, written_at=written)

    def _assign(self, place: str, value: object) -> None:
        with suppress(Invalid):  # The way there may be faulty too.
            self.document = apply_patch(self.document, {place: value})

    def _remove(self, path: list[str]) -> object:
        """Not by a patch, since an unknown key may hold dots."""
        value = _at(self.document, path)
        if path and isinstance(parent := _at(self.document, path[:-1]), dict | list):
            with suppress(LookupError):  # A required key may be missing.
                del parent[_key(parent, path[-1])]
        return value


def _key(node: object, part: str) -> Any:
    return int(part) if isinstance(node, list) else part


def _at(node: Any, path: list[str]) -> object:
    for part in path:
        try:
            node = node[_key(node, part)]
        except (LookupError, TypeError, ValueError):
            return None
    return node
