"""Finds the columns that would give a model a score that it cannot keep: identifiers, and the label again."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.labels import Labels
from normlab.datasets.names import word_set
from normlab.datasets.tables.values import Values
from normlab.datasets.task_choice import QUANTITY_WORDS

FEWEST_ROWS_TO_JUDGE = 10
ID_WORDS = word_set("id ids uid uuid guid")
# After another word, as in "order number". Before one they count: "number of rooms".
NUMBERING_WORDS = word_set("number no nr nbr num key")
# What pandas, R and SQL call the numbers of rows.
INDEX_NAMES = (["index", "level"], ["unnamed"], ["rownames"], ["row", "names"], ["rowid"], ["row", "id"])
MOST_BANDS = 10
FEWEST_BANDED_TARGETS = 10
MOST_SUMMED_COLUMNS = 200
ROWS_SUMMED = 2000


def is_named_as_id(values: Values) -> bool:
    return bool(values.words) and (values.words[-1] in ID_WORDS or values.words[0] == "id")


def is_identifier(values: Values) -> bool:
    """Its values name rows, and say nothing of them, unless it is by their order in the file."""
    if values.words in INDEX_NAMES:
        return values.is_text or values.are_whole
    if values.filled < FEWEST_ROWS_TO_JUDGE or not (values.is_text or values.are_whole):
        return False
    is_unique = values.distinct >= 0.8 * values.filled
    if values.is_text or is_named_as_id(values):
        return is_unique
    if QUANTITY_WORDS & set(values.words):
        return False
    if values.distinct == values.filled and (values.is_numbering or NUMBERING_WORDS & set(values.words[-1:])):
        return True
    # The numbers of rows start again in each file, and repeat where a row does.
    return 2 * values.distinct >= values.filled and np.mean(np.diff(values.load()) == 1) >= 0.8


def copies_label(values: Values, labels: Labels) -> bool:
    """Whether it is the label under other names, or in another unit, wherever it has a value."""
    x = values.load()
    x, y = x[~np.isnan(x)], labels.y[~np.isnan(x)]
    if len(x) < max(FEWEST_ROWS_TO_JUDGE, len(labels.y) / 2) or np.ptp(y) == 0:
        return False
    if labels.classes or values.is_text:
        return values.distinct <= 2 * len(np.unique(y)) and _is_renaming(x, y)
    return any(
        abs(np.corrcoef(first, second)[0, 1]) > 0.99999
        for first, second in [(x, y), *_with_logarithms(x, y), *_with_logarithms(y, x)]
    )


def is_cut_into_label(values: Values, labels: Labels) -> bool:
    """Whether one class lies below a threshold and the other right above it. A good input may do so too."""
    if len(labels.classes) != 2 or values.is_text or values.distinct < 100 or values.filled < len(labels.y):
        return False
    x = values.load()
    below, above = sorted((x[labels.y == 0], x[labels.y == 1]), key=np.mean)
    return min(len(below), len(above)) >= 20 and bool(0 < above.min() - below.max() < 20 * x.std() / len(x))


def bins_label(values: Values, labels: Labels) -> bool:
    """Whether it says which band the target is in, as "underweight" does of a weight."""
    if labels.classes or not 2 <= values.distinct <= MOST_BANDS or values.filled < len(labels.y):
        return False
    x, targets = values.load(), np.unique(labels.y)
    bands = sorted((labels.y[x == value] for value in np.unique(x)), key=np.mean)
    if len(targets) < FEWEST_BANDED_TARGETS * len(bands) or min(map(len, bands)) < FEWEST_ROWS_TO_JUDGE:
        return False
    # A cause with a strong effect leaves a gap between its bands, and a cut leaves none.
    widest = 10 * np.median(np.diff(targets))
    return all(0 <= above.min() - below.max() <= widest for below, above in itertools.pairwise(bands))


def parts_of_label(candidates: Sequence[Values], labels: Labels) -> list[Values]:
    """The columns that add up to the target, as a bill's items do to its total."""
    numeric = [each for each in candidates if not each.is_text and each.filled == len(labels.y)]
    if labels.classes or not 2 <= len(numeric) <= min(MOST_SUMMED_COLUMNS, len(labels.y) // 5):
        return []
    step = max(1, len(labels.y) // ROWS_SUMMED)
    x = np.stack([each.load()[::step].copy() for each in numeric], axis=1)
    y = labels.y[::step].astype(np.float64)
    scale = np.maximum(np.abs(x).max(axis=0), 1e-30)
    signs = np.round(np.linalg.lstsq(x / scale, y)[0] / scale)
    is_sum = np.abs(signs).max() == 1 and np.abs(x @ signs - y).max() <= 1e-3 * y.std()
    return [each for each, sign in zip(numeric, signs, strict=True) if sign] if is_sum else []


def _is_renaming(x: NDArray[np.float64], y: NDArray[np.float64]) -> bool:
    """Each label has a value of its own, apart from a slip in a hundred of its rows."""
    (_, x_ids), (labels, y_ids) = np.unique(x, return_inverse=True), np.unique(y, return_inverse=True)
    pairs, counts = np.unique(x_ids * len(labels) + y_ids, return_counts=True)
    is_usual = counts >= 0.99 * np.bincount(y_ids)[pairs % len(labels)]
    return len(np.unique(pairs[is_usual] // len(labels))) == len(labels) < len(y) / 2


def _with_logarithms(
    x: NDArray[np.float64], y: NDArray[np.float64]
) -> list[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    return [(np.log(x.astype(np.float64) + shift), y) for shift in (0, 1) if x.min() + shift > 0]
