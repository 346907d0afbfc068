"""New data as a model takes it, and the report of what did not fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from normlab.datasets.format import Manifest, Reading
from normlab.datasets.labels import NO_CLASS
from normlab.datasets.names import some_of
from normlab.datasets.tables.cells import Cell, text_of
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder, as_inputs, as_labels, label_encoder

PlaceOf = Callable[[int], str]
"""What a message calls a row of a chunk."""


class Tally(BaseModel):
    """The cells of one column that have the same trouble, and the first of them."""

    count: int
    example: str
    place: str

    def __str__(self) -> str:
        cells = "1 cell" if self.count == 1 else f"{self.count:,} cells"
        return f"{cells}, such as {some_of([self.example])} in {self.place}"


class Report(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    unseen: dict[str, Tally] = {}
    """By column: categories that training did not see. The model takes them for missing."""
    unreadable: dict[str, Tally] = {}
    """By column: cells that are not the numbers or dates that training saw. They count as missing too."""
    unknown_labels: Tally | None = None
    """Labels that are none of the model's classes, or no numbers. Their rows cannot be scored."""
    warnings: list[str] = []

    def messages(self) -> list[str]:
        """All of it, as sentences."""
        unseen = [
            f"{name!r} has categories that training did not see: {cells}."
            for name, cells in self.unseen.items()
        ]
        unreadable = [
            f"{name!r} has values that cannot be read: {cells}." for name, cells in self.unreadable.items()
        ]
        messages = [*self.warnings, *(f"{text} They count as missing." for text in (*unseen, *unreadable))]
        if self.unknown_labels:
            messages.append(
                f"The model does not know some labels, so they are not scored: {self.unknown_labels}."
            )
        return messages


@dataclass(frozen=True)
class Chunk:
    x: NDArray[Any]
    """As the dataset stores its samples: N×C×H×W in uint8 or float32, or N×columns in float32."""
    carried: dict[str, list[str]]
    """For each name in `Encoded.carried`, a text for each sample."""
    y: NDArray[Any] | None = None
    """Null if the data has no labels. Else int64 classes or float32 targets, with -1 or NaN for none."""

    @property
    def labelled(self) -> NDArray[np.bool]:
        """Which samples can be scored."""
        if self.y is None:
            return np.zeros(len(self.x), np.bool)
        return np.asarray(~np.isnan(self.y) if self.y.dtype.kind == "f" else self.y != NO_CLASS)


@dataclass(frozen=True)
class Encoded:
    """Iterate over it once."""

    rows: int
    carried: list[str]
    """The columns that the model does not use, or `file` for images: what joins a prediction to its row."""
    has_labels: bool
    chunks: Iterable[Chunk]
    report: Report
    """Complete once every chunk has been taken."""

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.chunks)


class CountingEncoder:
    """The upload's encoders, with a count of the cells that they cannot read."""

    def __init__(self, manifest: Manifest, reading: Reading, report: Report) -> None:
        self._classes = manifest.classes
        self._columns = [ColumnEncoder(column, reading) for column in manifest.columns]
        self._label = label_encoder(manifest.label or "", manifest.classes, reading)
        self._report = report

    def inputs(self, columns: Iterable[Sequence[Cell]], place_of: PlaceOf) -> NDArray[np.float32]:
        encoded = []
        for encoder, cells in zip(self._columns, columns, strict=True):
            name, values = encoder.column.name, encoder(cells)
            tallies = self._report.unseen if encoder.column.categories else self._report.unreadable
            if tally := _counted(tallies.get(name), cells, values, place_of):
                tallies[name] = tally
            encoded.append(values)
        return as_inputs(np.stack(encoded, axis=1))

    def labels(self, cells: Sequence[Cell], place_of: PlaceOf) -> NDArray[Any]:
        values = self._label(cells)
        self._report.unknown_labels = _counted(self._report.unknown_labels, cells, values, place_of)
        return as_labels(values, self._classes)


def _counted(
    tally: Tally | None, cells: Sequence[Cell], values: NDArray[np.float64], place_of: PlaceOf
) -> Tally | None:
    rows = np.flatnonzero(values == UNREADABLE).tolist()
    if rows:
        tally = tally or Tally(count=0, example=text_of(cells[rows[0]])[:200], place=place_of(rows[0]))
        tally.count += len(rows)
    return tally
