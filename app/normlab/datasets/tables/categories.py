"""Chooses a column's categories from the train split. A value that few rows have is never stored."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column
from normlab.datasets.labels import usual_spellings
from normlab.datasets.names import in_natural_order
from normlab.datasets.splits import Ids
from normlab.datasets.tables.cells import text_of
from normlab.datasets.tables.table import Table
from normlab.datasets.tables.values import Values

OTHER = "(other)"
FEWEST_ROWS = 5
MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Categories:
    column: Column
    pooled: int
    """How many values are too rare for a category of their own."""
    merged: list[str]
    """The spellings of one category that has several."""


def fewest_rows(train_rows: int) -> int:
    """In a tiny table, a tenth of the rows is not few. One row always is."""
    return min(FEWEST_ROWS, max(2, -(-train_rows // 10)))


def fit_categories(
    table: Table, values: Values, in_train: NDArray[np.bool], groups: Ids | None
) -> Categories:
    """A value of one group alone is rare too, as a patient's surname is in any number of visits."""
    numbers = values.load()
    rows = np.flatnonzero(in_train & ~np.isnan(numbers))
    ids = numbers[rows].astype(np.int64)
    counts = np.bincount(ids)
    is_common = counts >= fewest_rows(int(in_train.sum()))
    if groups is not None:
        pairs = np.unique(ids * len(groups) + groups[rows])
        is_common &= np.bincount(pairs // len(groups), minlength=len(counts)) > 1
    common = [each for each in np.argsort(-counts, kind="stable").tolist() if is_common[each]]

    spellings: defaultdict[int, Counter[str]] = defaultdict(Counter)
    is_kept = np.isin(numbers, common[:MOST_CATEGORIES])
    for cell, number, kept in zip(table.cells(values.name), numbers.tolist(), is_kept.tolist(), strict=True):
        if kept:
            spellings[int(number)][text_of(cell)] += 1
    names = in_natural_order(next(iter(usual_spellings(each).values())) for each in spellings.values())
    pooled = int(np.count_nonzero(counts)) - len(names)
    if pooled:
        names = [*(name for name in names if name != OTHER), OTHER]
    column = values.column.model_copy(update={"categories": names, "has_other": pooled > 0})
    return Categories(column, pooled, next((list(each) for each in spellings.values() if len(each) > 1), []))
