"""What each swept path is to a comparison: a rival, a condition, or a choice that each rival makes."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import JsonValue

from normlab.spec import label_point, label_value
from normlab.spec.base import models_in, tag_of
from normlab.spec.norms import AnyNorm

Point = Mapping[str, JsonValue]

_NORM_TYPES = {tag_of(model) for model in models_in(AnyNorm)}
# A tracked run names its own parameters.
_NORM_NAMES = {"norm", "norm_layer", "norm_type", "normalization"}
_LEARNING_RATE_NAMES = {"lr", "learning_rate"}
_CHOICE_NAMES = {*_LEARNING_RATE_NAMES, "optimizer", "weight_decay", "warmup_steps"}


@dataclass(frozen=True)
class Roles:
    rivals: list[str]
    """The norm. Where that does not vary, whatever does."""
    choices: list[str]
    """Such as the learning rate: each rival is judged at its best value."""
    conditions: list[str]
    """Such as the batch size: each value has a comparison of its own."""

    @classmethod
    def of(cls, points: Sequence[Point]) -> Self:
        varied = [path for path in points[0] if len({key_of(point, [path]) for point in points}) > 1]
        # Scores on different data are never rivals.
        comparable = [path for path in varied if path != "dataset"]
        norms = [path for path in comparable if _is_about_norms(path, [point[path] for point in points])]
        choices = [path for path in comparable if path not in norms and _is_choice(path)]
        for rivals in (norms, [path for path in comparable if path not in choices]):
            conditions = [path for path in varied if path not in rivals + choices]
            if _count(points, conditions + rivals) > _count(points, conditions):
                return cls(rivals, choices, conditions)
        return cls(comparable, [], [path for path in varied if path not in comparable])


def norm_type(value: JsonValue) -> str | None:
    name = value.get("type") if isinstance(value, dict) else value
    return name if isinstance(name, str) and name in _NORM_TYPES else None


def name_of(point: Point) -> str:
    """A norm on its own needs no "norm=" before it."""
    values = list(point.values())
    return label_value(values[0]) if len(values) == 1 and norm_type(values[0]) else label_point(point)


def is_learning_rate(path: str) -> bool:
    return path.rpartition(".")[2] in _LEARNING_RATE_NAMES


def key_of(point: Point, paths: Iterable[str]) -> str:
    return json.dumps([point[path] for path in paths], sort_keys=True)


def grouped(indices: Iterable[int], key: Callable[[int], str]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index in indices:
        groups.setdefault(key(index), []).append(index)
    return list(groups.values())


def _count(points: Sequence[Point], paths: list[str]) -> int:
    return len({key_of(point, paths) for point in points})


def _is_about_norms(path: str, values: list[JsonValue]) -> bool:
    return not _NORM_NAMES.isdisjoint(path.split(".")) or all(map(norm_type, values))


def _is_choice(path: str) -> bool:
    return not _CHOICE_NAMES.isdisjoint(path.split("."))
