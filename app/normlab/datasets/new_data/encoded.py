"""New data as a model takes it, and the report of what did not fit."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from normlab.datasets.labels import NO_CLASS
from normlab.datasets.names import some_of

MOST_NOTES = 10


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
    """By column: categories that training did not see, or saw too rarely."""
    unreadable: dict[str, Tally] = {}
    """By column: cells that are not the numbers or dates that training saw. Their rows get no prediction."""
    far: dict[str, Tally] = {}
    """By column: numbers far beyond the dataset's. Their rows get no prediction."""
    empty_rows: int = 0
    unknown_labels: Tally | None = None
    """Labels that are none of the model's classes, or no numbers. Their rows cannot be scored."""
    notes: dict[str, list[str]] = {}
    """By what is wrong with them: the names of series."""
    warnings: list[str] = []

    def messages(self) -> list[str]:
        """All of it, as sentences."""
        refused = "Those rows have no prediction."
        messages = [
            *self.warnings,
            *(
                f"For {some_of(names) if any(names) else 'this series'}, {note}."
                for note, names in itertools.islice(self.notes.items(), MOST_NOTES)
            ),
            *(
                f"{name!r} has values that cannot be read: {cells}. {refused}"
                for name, cells in self.unreadable.items()
            ),
            *(
                f"{name!r} has values far beyond the dataset's: {cells}. {refused}"
                for name, cells in self.far.items()
            ),
            *(
                f"{name!r} has categories that the model does not know: {cells}."
                for name, cells in self.unseen.items()
            ),
        ]
        if self.empty_rows:
            messages.append(f"Rows without any value have no prediction: {self.empty_rows:,} in all.")
        if self.unknown_labels:
            messages.append(
                f"The model does not know some labels, so they are not scored: {self.unknown_labels}."
            )
        return messages


class Note(NamedTuple):
    """What is wrong with one sample."""

    text: str
    refuses: bool
    """Whether a prediction would be meaningless."""


@dataclass(frozen=True)
class Chunk:
    x: NDArray[Any]
    """As the dataset stores its samples: N×C×H×W in uint8 or float32, or else float32."""
    carried: dict[str, list[str]]
    """For each name in `Encoded.carried`, a text for each sample."""
    y: NDArray[Any] | None = None
    """Null if the data has no labels. Else int64 classes or float32 targets, with -1 or NaN for none."""
    notes: list[Note | None] | None = None
    """One for each sample. Null for images, which are refused as a whole or not at all."""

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
