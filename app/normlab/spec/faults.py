"""Validates a document, and turns pydantic's errors into faults with a place and a remedy."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from normlab.errors import MOST_FAULTS, Fault, Invalid
from normlab.spec.base import SpecModel, models_in, nearest, tag_of
from normlab.spec.document import Document
from normlab.spec.labels import label_value, shorten
from normlab.spec.model import Spec
from normlab.spec.patch import apply_patch
from normlab.spec.tuning import Range

# What other libraries call our fields and types, where the spelling is no guide.
_SYNONYMS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "filters": "channels",
    "out_channels": "channels",
    "units": "features",
    "out_features": "features",
    "kernel_size": "kernel",
    "num_groups": "groups",
    "rate": "p",
    "model": "network",
    "dense": "linear",
    "cnn": "convnet",
    "min": "low",
    "max": "high",
    "n_trials": "trials",
}
_MAPPING_ERRORS = {"model_type", "model_attributes_type", "dict_type"}


def parse_spec(document: Mapping[str, Any]) -> Spec:
    try:
        return Spec.model_validate(document)
    except ValidationError as error:
        causes = _without_echoes(error.errors(include_url=False))
        raise Invalid([_explain(cause) for cause in causes[:MOST_FAULTS]]) from None


@dataclass(frozen=True)
class Mended:
    """A faulty document as it was probably meant, in which further faults can be looked for."""

    document: Document
    left_out: list[list[str]]
    """The path of each value that could not be guessed."""

    def stands_by(self, fault: Fault) -> bool:
        """Whether a fault of it is one of the original too, whatever those values were meant to be."""
        section = fault.place.partition(".")[0]
        return not any(path[0] == section or path[-1] in fault.message for path in self.left_out)


def mend(document: Document) -> Mended:
    errors: list[ErrorDetails] = []
    try:
        Spec.model_validate(document)
    except ValidationError as error:
        errors = _without_echoes(error.errors(include_url=False))
    left_out = []
    for cause in reversed(errors[:MOST_FAULTS]):  # So that a list's indices stay right.
        path, owner, choices = _locate(cause["loc"])
        if path[:1] in (["sweep"], ["tune"]):  # Without its values, there is no telling what the runs are.
            continue
        patch: dict[str, Any] = {".".join(path): None}
        if cause["type"] == "extra_forbidden" and (key := _guess(path[-1], list(owner.model_fields))):
            patch[".".join([*path[:-1], key])] = cause["input"]
        elif cause["type"] == "union_tag_invalid" and (
            tag := _guess(label_value(cause["input"]["type"]), [tag_of(model) for model in choices])
        ):
            patch = {".".join([*path, "type"]): tag}
        else:
            left_out.append(path or [""])
        with suppress(Invalid):
            document = apply_patch(document, patch)
    return Mended(document, left_out)


def _without_echoes(errors: list[ErrorDetails]) -> list[ErrorDetails]:
    """Drops a default that depends on a faulty field, and a missing key beside an unknown one."""
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    return [
        error
        for error in errors
        if error["type"] != "default_factory_not_called"
        and not (error["type"] == "missing" and error["loc"][:-1] in misspelt)
    ]


def _explain(error: ErrorDetails) -> Fault:
    path, owner, choices = _locate(error["loc"])
    kind, given = error["type"], error["input"]
    if path[:1] == ["tune"] and len(path) > 2:
        owner = Range
    if kind == "extra_forbidden":
        message = _unknown_key(path[-1], owner)
    elif kind == "union_tag_invalid":
        message = _unknown("type", label_value(given["type"]), [tag_of(model) for model in choices])
    elif kind == "union_tag_not_found":
        message = f"needs a type: one of {', '.join(map(tag_of, choices))}"
    elif kind == "missing":
        field = owner.model_fields.get(path[-1])
        message = (
            f"is required ({field.description.rstrip('.')})" if field and field.description else "is required"
        )
    elif kind == "value_error":
        message = str(error["ctx"]["error"])
    elif kind == "list_type" and path[0] == "sweep" and isinstance(given, dict):
        message = "a sweep maps whole dotted paths to lists, as in training.batch_size: [8, 32]"
    elif path[0] == "seeds" and isinstance(given, str):
        message = f"must list each seed, such as [0, 1, 2], not {shorten(given)}"
    elif kind in ("too_short", "string_too_short"):
        message = "must not be empty"
    else:
        message = f"{_expectation(error)}, not {shorten(label_value(given)) or 'empty'}"
    return Fault(place=".".join(map(shorten, path)), message=message)


def _expectation(error: ErrorDetails) -> str:
    if error["type"] in _MAPPING_ERRORS:
        return "must be a mapping, such as {key: value}"
    if error["type"] in ("list_type", "tuple_type"):
        return "must be a list, such as [1, 2]"
    if error["type"] == "less_than_equal":
        return f"must be at most {error['ctx']['le']:.10g}"
    requirement = error["msg"].partition(", unable to")[0].partition(", got")[0]
    return "must" + requirement.partition("should")[2] if "should" in requirement else requirement


def _locate(location: tuple[int | str, ...]) -> tuple[list[str], type[SpecModel], list[type[SpecModel]]]:
    """The path without pydantic's union tags, the model with its last key, and the models allowed there."""
    path: list[str] = []
    owner: type[SpecModel] = Spec
    choices = [owner]
    for part in location:
        if isinstance(part, str) and len(choices) > 1:
            choices = [model for model in choices if tag_of(model) == part]
            continue
        path.append(str(part))
        if isinstance(part, str) and choices:
            owner = choices[0]
            field = owner.model_fields.get(part)
            choices = models_in(field.annotation) if field else []
    return path, owner, choices


def _unknown_key(key: str, owner: type[SpecModel]) -> str:
    known = list(owner.model_fields)
    wanted = _SYNONYMS.get(key, key)
    if wanted not in known and "type" not in known:
        homes = [path for path in _paths(Spec) if path.rpartition(".")[2] == wanted]
        if homes:
            return f"unknown key '{key}'; did you mean {' or '.join(homes)}?"
    message = _unknown("key", key, known)
    return f"{tag_of(owner)} has an {message}" if "type" in known else message


def _guess(word: str, known: list[str]) -> str | None:
    return _SYNONYMS[word] if _SYNONYMS.get(word) in known else nearest(word, known)


def _unknown(what: str, word: str, known: list[str]) -> str:
    guess = _guess(word, known)
    remedy = f"did you mean '{guess}'?" if guess else f"use one of {', '.join(known)}"
    return f"unknown {what} '{shorten(word)}'; {remedy}"


def _paths(model: type[SpecModel]) -> Iterator[str]:
    """The dotted path of each field, following the default wherever there is a choice of types."""
    for name, field in model.model_fields.items():
        yield name
        if name != "layers":
            for inner in models_in(field.annotation)[:1]:
                yield from (f"{name}.{path}" for path in _paths(inner))
