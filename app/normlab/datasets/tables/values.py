"""A whole column as numbers, kept on disk, for the decisions that look at every row."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Scratch
from normlab.datasets.format import Column, Reading
from normlab.datasets.names import spelling_key, words_of
from normlab.datasets.splits import Ids, as_ids
from normlab.datasets.tables.cells import text_of
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder
from normlab.datasets.tables.table import Table


@dataclass(frozen=True)
class Values:
    column: Column
    filled: int
    distinct: int
    are_whole: bool
    """Whether they are whole numbers without a unit, as identifiers can be."""
    is_numbering: bool
    """Whether they are whole numbers that leave few gaps, as 1, 2, 3 do."""
    path: Path = field(repr=False)

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def words(self) -> list[str]:
        return words_of(self.name.replace("#", " id"))

    @property
    def is_text(self) -> bool:
        return self.column.type == "category"

    def load(self) -> NDArray[np.float64]:
        """NaN where there is none. Each category has a number, whatever its spelling."""
        return np.fromfile(self.path)

    def ids(self) -> Ids:
        """A row without a value belongs with no other."""
        values = self.load()
        missing = np.isnan(values)
        return as_ids(
            np.where(missing, -1 - np.arange(len(values)), np.unique(values, return_inverse=True)[1])
        )


def read_values(table: Table, column: Column, reading: Reading) -> Values:
    if column.type == "category":
        values = _category_numbers(table, column.name, column.name in reading.verbatim)
    else:
        values = ColumnEncoder(column, reading).whole_column(table)
        values[values == UNREADABLE] = math.nan
    return stored_values(column, values, table.scratch)


def stored_values(column: Column, values: NDArray[np.float64], scratch: Scratch) -> Values:
    present = values[~np.isnan(values)]
    distinct = np.unique(present)
    is_plain = column.type == "number" and not (column.time or column.unit)
    are_whole = is_plain and len(distinct) > 0 and bool((distinct == np.floor(distinct)).all())
    is_numbering = are_whole and bool(np.ptp(distinct) < 1.5 * len(distinct))
    values.tofile(path := scratch.new_file())
    return Values(column, len(present), len(distinct), are_whole, is_numbering, path)


def _category_numbers(table: Table, name: str, as_written: bool) -> NDArray[np.float64]:
    """By their hashes, so that a million names are never in memory at once."""
    hashes = []
    for batch in table.batches([name]):
        texts = {cell: text_of(cell) for cell in set(batch.columns[name])}
        known = {cell: hash(text if as_written else spelling_key(text)) for cell, text in texts.items()}
        hashes.append(np.array([known[cell] for cell in batch.columns[name]], np.int64))
    joined = np.concatenate(hashes)
    return np.where(joined == hash(""), math.nan, as_ids(joined))
