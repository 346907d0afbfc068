"""Validates a document, and turns pydantic's errors into faults with a place and a remedy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from normlab.errors import MOST_FAULTS, Fault, Invalid
from normlab.spec.base import SpecModel, models_in, nearest, tag_of
from normlab.spec.model import Spec
from normlab.spec.short_names import label_value, shorten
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
Root = TypeVar("Root", bound=SpecModel)

_MAPPING_ERRORS = {"model_type", "model_attributes_type", "dict_type"}


class Malformed(Invalid):
    """A document that is no spec yet, so that nothing in it has been planned."""


def parse_spec(document: Mapping[str, Any]) -> Spec:
    return parse_as(Spec, document)


def parse_as(root: type[Root], document: Mapping[str, Any]) -> Root:
    try:
        return root.model_validate(document)
    except ValidationError as error:
        raise Malformed([_explain(cause, root) for cause in _causes(error)]) from None


@dataclass(frozen=True)
class Correction:
    """What a faulty part of a document was probably meant to be."""

    path: list[str]
    moves_to: list[str] | None = None
    """For a key that is misspelt, or in the wrong section."""
    type: str | None = None
    """For a misspelt type. With neither, there is no telling."""
    is_unknown_key: bool = False


def corrections(document: Mapping[str, Any]) -> list[Correction]:
    try:
        Spec.model_validate(document)
    except ValidationError as error:
        return [_correction(cause) for cause in _causes(error)]
    return []


def _correction(error: ErrorDetails) -> Correction:
    path, owner, choices = _locate(error["loc"], Spec)
    if error["type"] == "union_tag_invalid":
        return Correction(path, type=_guess(label_value(error["input"]["type"]), list(map(tag_of, choices))))
    if error["type"] != "extra_forbidden":
        return Correction(path)
    if homes := _homes(path[-1], owner, Spec):
        return Correction(path, homes[0].split(".") if len(homes) == 1 else None)
    key = _guess(path[-1], list(owner.model_fields))
    return Correction(path, [*path[:-1], key] if key else None, is_unknown_key=True)


def _causes(error: ValidationError) -> list[ErrorDetails]:
    """Without their echoes: a default that depends on a faulty field, and a key that is only misspelt."""
    errors = [
        each for each in error.errors(include_url=False) if each["type"] != "default_factory_not_called"
    ]
    unknown = [each["loc"] for each in errors if each["type"] == "extra_forbidden"][:MOST_FAULTS]

    def is_misspelt(missing: tuple[int | str, ...]) -> bool:
        beside = (str(each[-1]) for each in unknown if each[:-1] == missing[:-1])
        return any(_guess(key, [str(missing[-1])]) for key in beside)

    return [each for each in errors if not (each["type"] == "missing" and is_misspelt(each["loc"]))][
        :MOST_FAULTS
    ]


def _explain(error: ErrorDetails, root: type[SpecModel]) -> Fault:
    path, owner, choices = _locate(error["loc"], root)
    kind, given = error["type"], error["input"]
    if path[:1] == ["tune"] and len(path) > 2:
        owner = Range
    if kind == "extra_forbidden":
        message = _unknown_key(path[-1], owner, root)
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


def _locate(
    location: tuple[int | str, ...], root: type[SpecModel]
) -> tuple[list[str], type[SpecModel], list[type[SpecModel]]]:
    """The path without pydantic's union tags, the model with its last key, and the models allowed there."""
    path: list[str] = []
    owner = root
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


def _homes(key: str, owner: type[SpecModel], root: type[SpecModel]) -> list[str]:
    """The dotted paths at which a key belongs that stands in the wrong section."""
    wanted = _SYNONYMS.get(key, key)
    if wanted in owner.model_fields or "type" in owner.model_fields:
        return []
    return [path for path in _paths(root) if wanted in (path, path.rpartition(".")[2])]


def _unknown_key(key: str, owner: type[SpecModel], root: type[SpecModel]) -> str:
    known = list(owner.model_fields)
    if (homes := _homes(key, owner, root)) == [key] and "." in key:
        return f"unknown key '{key}'; only sweep and tune take dotted paths, so nest its parts"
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
