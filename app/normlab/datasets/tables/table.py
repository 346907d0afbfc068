"""A table on its way from a file to an array: first as rows, and then as batches of columns on disk."""

import itertools
import marshal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Scratch, check_unpacked_size
from normlab.datasets.labels import TRAIN
from normlab.datasets.tables.cells import Cell

CELLS_IN_A_BATCH = 2**17
FEWEST_ROWS_IN_A_BATCH = 32

Extent = tuple[int, int]
"""An offset and a size in a file."""


class Row(NamedTuple):
    line: int
    cells: Sequence[Cell]

    @property
    def is_empty(self) -> bool:
        return self.cells.count("") == len(self.cells)


@dataclass(frozen=True)
class RawTable:
    """What the reader of any format gives."""

    header: list[str]
    """Empty where the file gives a column no name."""
    rows: Iterable[Row]
    """They can be read once, and each has a cell for every column."""
    row_word: str = "row"
    """What a message calls the place of a row."""
    delimiter: str | None = None
    sheet: str | None = None
    ends_with_label: bool = False
    """Whether the format's convention is that the last column is the label."""
    declared_text: frozenset[str] = frozenset()
    """The columns that the file says are text."""
    nested: set[str] = field(default_factory=set)
    """The columns that hold lists or bytes. Like `warnings`, it is complete once the rows are read."""
    warnings: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [name or f"column{position}" for position, name in enumerate(self.header, start=1)]

    def batches(self, positions: Mapping[str, int], file: str = "", split: int = TRAIN) -> Iterator["Batch"]:
        """The columns at these positions, under these names."""
        rows, size = (
            iter(self.rows),
            max(FEWEST_ROWS_IN_A_BATCH, CELLS_IN_A_BATCH // max(1, len(self.header))),
        )
        place = f"{self.row_word} {{}}" + (f" ({file})" if file else "")
        while batch := list(itertools.islice(rows, size)):
            columns = list(zip(*(row.cells for row in batch), strict=True))
            chosen: dict[str, Sequence[Cell]] = {
                name: columns[position] for name, position in positions.items()
            }
            yield Batch(chosen, [row.line for row in batch], [split] * len(batch), place)


class Batch(NamedTuple):
    columns: dict[str, Sequence[Cell]]
    lines: list[int]
    splits: list[int]
    place_format: str

    def place(self, row: int) -> str:
        return self.place_format.replace("{}", str(self.lines[row]), 1)

    def where(self, keep: Sequence[bool]) -> "Batch":
        def kept(values: Sequence[Any]) -> list[Any]:
            return list(itertools.compress(values, keep))

        columns: dict[str, Sequence[Cell]] = {name: kept(cells) for name, cells in self.columns.items()}
        return Batch(columns, kept(self.lines), kept(self.splits), self.place_format)


class Table:
    """Batches in a temporary file, so that several passes need neither the memory nor a second parsing."""

    def __init__(self, scratch: Scratch, batches: Iterable[Batch] = ()) -> None:
        self.scratch = scratch
        self._path = scratch.new_file()
        self._batches: list[tuple[dict[str, Extent], Extent]] = []
        self.rows = 0
        self.extend(batches)

    def extend(self, batches: Iterable[Batch]) -> None:
        with self._path.open("ab") as file:

            def write(values: Any) -> Extent:
                return file.tell(), file.write(marshal.dumps(values))

            for batch in batches:
                if batch.lines:
                    # Column by column, so that a pass reads only those that it looks at.
                    columns = {name: write(cells) for name, cells in batch.columns.items()}
                    self._batches.append((columns, write(batch[1:])))
                    self.rows += len(batch.lines)
                    check_unpacked_size(file.tell(), self.scratch.limits)

    def batches(self, names: Iterable[str] | Literal["all"] = "all") -> Iterator[Batch]:
        wanted = None if names == "all" else list(names)
        with self._path.open("rb") as file:

            def read(extent: Extent) -> Any:
                file.seek(extent[0])
                return marshal.loads(file.read(extent[1]))

            for columns, places in self._batches:
                chosen = columns if wanted is None else [name for name in wanted if name in columns]
                yield Batch({name: read(columns[name]) for name in chosen}, *read(places))

    def cells(self, name: str) -> Iterator[Cell]:
        for batch in self.batches([name]):
            yield from batch.columns.get(name, ())

    def has_more_values_than(self, most: int, name: str) -> bool:
        values: set[Cell] = set()
        for batch in self.batches([name]):
            values.update(batch.columns[name])
            if len(values - {""}) > most:
                return True
        return False

    def splits(self) -> NDArray[np.int8]:
        return np.fromiter((split for batch in self.batches([]) for split in batch.splits), np.int8)

    def place(self, row: int) -> str:
        for batch in self.batches([]):
            if row < len(batch.lines):
                return batch.place(row)
            row -= len(batch.lines)
        raise IndexError(row)

    def where(self, keep: NDArray[np.bool]) -> "Table":
        flags = iter(keep.tolist())
        batches = (batch.where(list(itertools.islice(flags, len(batch.lines)))) for batch in self.batches())
        return Table(self.scratch, batches)
