"""The label of every sample: a class or a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.names import in_natural_order, some_of, spelling_key
from normlab.errors import Invalid

TRAIN, VAL, TEST, LEFT_OUT = range(4)
NO_CLASS = -1
FEW_CLASSES = 20


@dataclass(frozen=True)
class Labels:
    """In the order of the file."""

    classes: list[str]
    """Empty for regression."""
    y: NDArray[Any]
    """Indices into `classes`, or the targets as float32."""
    split: NDArray[np.int8]
    """As the upload gives it: TRAIN where it says nothing."""
    decisions: Sequence[str] = ()


def class_labels(classes: Sequence[str], y: NDArray[np.int64], given: NDArray[np.int8] | None) -> Labels:
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no labelled rows"
        raise Invalid.at("file", f"Classification needs at least two classes, and the data has {found}.")
    return Labels(list(classes), y, np.full(len(y), TRAIN, np.int8) if given is None else given)


def target_labels(targets: NDArray[np.float32], given: NDArray[np.int8]) -> Labels:
    if not len(targets) or targets.min() == targets.max():
        raise Invalid.at("label", "Regression needs labels that differ, and these are all the same.")
    return Labels([], targets, given)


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


def class_warnings(labels: Labels, split: NDArray[np.int8]) -> list[str]:
    def absent_from(part: int) -> list[str]:
        counts = np.bincount(labels.y[split == part], minlength=len(labels.classes))
        return [labels.classes[index] for index in np.flatnonzero(counts == 0)]

    if not labels.classes:
        return []
    warnings = []
    if untrained := absent_from(TRAIN):
        warnings.append(f"No model can learn the classes that train lacks: {some_of(untrained)}.")
    if unscored := in_natural_order({*absent_from(VAL), *absent_from(TEST)}):
        warnings.append(f"Scores say little of the classes that val or test lacks: {some_of(unscored)}.")
    return warnings
