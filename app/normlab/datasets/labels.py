"""Turns labels into classes, and deals the rows into train, val and test."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import SPLITS, SplitName
from normlab.errors import Invalid

TRAIN, VAL, TEST = range(3)
HELD_OUT_SHARE = 0.15
SPLIT_SPELLINGS: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


@dataclass(frozen=True)
class Labels:
    """The label and the split of every row, in the order of the file."""

    classes: list[str]
    """Empty for regression."""
    y: NDArray[Any]
    """Indices into `classes`, or the targets as float32."""
    split: NDArray[np.int8]


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted as people would: 2 before 10, img2 before img10, and letter case last."""

    def key(name: str) -> tuple[float, str]:
        number = float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else np.inf
        return number, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name.casefold())

    return sorted(sorted(names), key=key)


def check_class_count(classes: int, rows: int, place: str) -> None:
    if classes > max(20, rows // 2):
        raise Invalid.at(
            place,
            f"The {rows:,} labels have {classes:,} different values, so they are identifiers or "
            "measurements. The task is classification: a label must be one of a few classes.",
        )


def split_labels(
    classes: Sequence[str], y: NDArray[np.int64], given: NDArray[np.int8] | None, seed: int
) -> Labels:
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labelled rows"
        raise Invalid.at("file", f"Classification needs at least two classes, and the data has {found}.")
    return Labels(list(classes), y, _deal(y, given, seed))


def split_targets(targets: NDArray[np.float32], given: NDArray[np.int8] | None, seed: int) -> Labels:
    """Low, middling and high targets are spread over the splits as classes would be."""
    if not len(targets) or targets.min() == targets.max():
        raise Invalid.at("label", "Regression needs labels that differ, and these are all the same.")
    bands = min(10, max(1, len(targets) // 10))
    rank = np.argsort(np.argsort(targets, kind="stable"))
    return Labels([], targets, _deal(rank * bands // len(targets), given, seed))


def _deal(y: NDArray[np.int64], given: NDArray[np.int8] | None, seed: int) -> NDArray[np.int8]:
    """Each split that `given` lacks takes 15% of train, in proportion from every value of `y`."""
    split = np.full(len(y), TRAIN, np.int8) if given is None else given.copy()
    size = max(1, round(HELD_OUT_SHARE * np.count_nonzero(split == TRAIN)))
    # NumPy promises that the legacy generator's stream never changes, and so neither does a split.
    random = np.random.RandomState(seed)
    for held_out in (TEST, VAL):
        if held_out not in split:
            pool = np.flatnonzero(split == TRAIN)
            split[pool[_stratified_sample(y[pool], size, random)]] = held_out
    for index, name in enumerate(SPLITS):
        if index not in split:
            raise Invalid.at(
                "file",
                f"The {len(y)} rows leave none for the {name} split. Add more rows for each label.",
            )
    return split


def _stratified_sample(y: NDArray[np.int64], size: int, random: np.random.RandomState) -> NDArray[np.intp]:
    """Up to `size` rows, never the last one of a class. scikit-learn's splitter refuses rare classes."""
    if not len(y):
        return np.empty(0, np.intp)
    counts = np.bincount(y)
    exact = counts * size / len(y)
    quotas = exact.astype(np.int64)
    by_remainder = np.argsort(quotas - exact, kind="stable")
    with_rows_to_spare = by_remainder[(counts - quotas)[by_remainder] > 1]
    quotas[with_rows_to_spare[: size - quotas.sum()]] += 1
    quotas = np.minimum(quotas, counts - 1)

    shuffled = random.permutation(len(y))
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    place_in_class = np.arange(len(y)) - (np.cumsum(counts) - counts)[y[by_class]]
    return by_class[place_in_class < quotas[y[by_class]]]


def class_warnings(labels: Labels) -> list[str]:
    def absent_from(split: int) -> list[str]:
        counts = np.bincount(labels.y[labels.split == split], minlength=len(labels.classes))
        return [labels.classes[index] for index in np.flatnonzero(counts == 0)]

    if not labels.classes:
        return []
    warnings = []
    if untrained := absent_from(TRAIN):
        warnings.append(f"No model can learn the classes that train lacks: {some_of(untrained)}.")
    if unscored := in_natural_order({*absent_from(VAL), *absent_from(TEST)}):
        warnings.append(f"Scores say little of the classes that val or test lacks: {some_of(unscored)}.")
    return warnings


def some_of(names: Sequence[str], most: int = 8) -> str:
    """Names for a message, which stays short however many and long they are."""
    shown = ", ".join(repr(name if len(name) <= 60 else name[:59] + "…") for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
