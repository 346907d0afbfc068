"""Makes classes or targets of labels, and deals the rows into train, val and test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import SPLITS
from normlab.datasets.names import in_natural_order, some_of, spelling_key
from normlab.errors import Invalid

TRAIN, VAL, TEST = range(3)
HELD_OUT_SHARE = 0.15
NO_CLASS = -1
FEW_CLASSES = 20


@dataclass(frozen=True)
class Labels:
    """The label and the split of every row, in the order of the file."""

    classes: list[str]
    """Empty for regression."""
    y: NDArray[Any]
    """Indices into `classes`, or the targets as float32."""
    split: NDArray[np.int8]


def are_too_many_classes(classes: int, rows: int) -> bool:
    return classes > max(FEW_CLASSES, rows // 2)


def check_class_count(classes: int, rows: int, place: str) -> None:
    if are_too_many_classes(classes, rows):
        raise Invalid.at(
            place,
            f"The {rows:,} labels have {classes:,} different values, so they are identifiers or "
            "measurements, not classes. Choose another label or, for numbers, set `task` to regression.",
        )


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """The class of each spelling: yes, YES and "yes." are one, spelled the commonest way without a dot."""
    usual: dict[str, str] = {}
    for spelling in sorted(counts, key=lambda spelling: (spelling.endswith("."), -counts[spelling])):
        usual.setdefault(spelling_key(spelling), spelling)
    return {spelling: usual[spelling_key(spelling)] for spelling in counts}


def quantity_warnings(numbers: NDArray[Any]) -> list[str]:
    """For labels that are numbers, and became classes because nobody named the task."""
    values, counts = np.unique(numbers, return_counts=True)
    are_whole = bool((values == np.floor(values)).all())
    # Classes are often numbered from 0 or 1 without a gap, and then each has several rows.
    are_numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1 and counts.min() > 2
    if len(values) <= (10 if are_whole else 2) or (are_whole and are_numbered):
        return []
    return [
        f"The label's {len(values):,} values, from {values[0]:g} to {values[-1]:g}, were taken as classes, "
        "but they look like a quantity. To predict it as a number, set `task` to regression."
    ]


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
