"""Signals in text files, one on each line: the .ts of the UCR and UEA archives, or a table's rows."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Scratch, check_unpacked_size
from normlab.datasets.format import Column, Reading
from normlab.datasets.names import some_of
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables.cells import Cell, Missing, is_blank, text_of
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder
from normlab.datasets.tables.number_formats import Survey, assumed_decimal_mark, evident_decimal_mark
from normlab.datasets.tables.table import Batch, RawTable
from normlab.datasets.tables.text import read_lines
from normlab.datasets.writer import rows_in_a_chunk
from normlab.errors import Invalid
from normlab.text import counted

TIMED_VALUE = re.compile(r"\([^()]*,([^(),]*)\)")
ROWS_SURVEYED = 50


class Recording(NamedTuple):
    values: NDArray[np.float32]
    """Channels × length."""
    label: str
    """Empty if it has none."""
    place: str


def is_ts(path: Path, encoding: str | None) -> bool:
    with path.open(encoding=encoding or "utf-8", errors="replace") as file:
        head = file.read(2**16)
    tags = r"problemname|timestamps|univariate|classlabel|targetlabel"
    return re.search(rf"^\ufeff?@({tags})\b", head, re.IGNORECASE | re.MULTILINE) is not None


def read_ts(path: Path, options: ReadingOptions) -> tuple[Iterator[Recording], str | None]:
    """The recordings, and the task that the header declares: null if they have no labels."""
    lines = enumerate(map(str.strip, read_lines(path, options.encoding)), start=1)
    statements = ((number, line) for number, line in lines if line and line[0] not in "#%")
    header = [line.lower().split() for _, line in itertools.takewhile(_is_before_data, statements)]
    flags = {words[0] for words in header if words[1:2] == ["true"]}
    task = "classification" if "@classlabel" in flags else "regression" if "@targetlabel" in flags else None
    numbers = _Numbers(Reading(missing=options.missing))

    def recordings() -> Iterator[Recording]:
        for number, line in statements:
            parts = (TIMED_VALUE.sub(r"\1", line) if "@timestamps" in flags else line).split(":")
            label = parts.pop().strip() if task else ""
            if not parts:
                raise Invalid.at("file", f"Line {number} has no colon between its values and its label.")
            channels = [numbers(part.replace(" ", "").split(","), f"line {number}") for part in parts]
            values = np.full((len(channels), max(map(len, channels))), np.nan, np.float32)
            for row, channel in zip(values, channels, strict=True):
                row[: len(channel)] = channel
            yield Recording(values, "" if is_blank(label) else label, f"line {number}")

    return recordings(), task


def _is_before_data(statement: tuple[int, str]) -> bool:
    return not statement[1].lower().startswith("@data")


def read_rows(
    raw: RawTable, positions: Sequence[int], label: int | None, options: ReadingOptions
) -> Iterator[Recording]:
    """Each row's cells at `positions` are one channel."""
    rows, survey = iter(raw.rows), Survey("the signals")
    first = list(itertools.islice(rows, ROWS_SURVEYED))
    for row in first:
        cells = [row.cells[position] for position in positions]
        survey.add(Batch({survey.name: cells}, [row.line] * len(cells), [], f"{raw.row_word} {{}}"))
    decimal = options.decimal or evident_decimal_mark([survey])
    decimal = decimal or assumed_decimal_mark([survey], raw.delimiter)
    numbers, missing = _Numbers(Reading(missing=options.missing, decimal=decimal)), Missing(options.missing)
    for row in itertools.chain(first, rows):
        place = f"{raw.row_word} {row.line}"
        [name] = [""] if label is None else missing.emptied([row.cells[label]])
        if label is not None and decimal == "comma" and re.fullmatch(r"-?\d*,\d+", text_of(name)):
            name = text_of(name).replace(",", ".")
        yield Recording(numbers([row.cells[at] for at in positions], place)[None], text_of(name), place)


class _Numbers:
    def __init__(self, reading: Reading) -> None:
        self._missing = Missing(reading.missing)
        self._encode = ColumnEncoder(Column(name="", type="number"), reading)

    def __call__(self, cells: Sequence[Cell], place: str) -> NDArray[np.float32]:
        values = self._encode(self._missing.emptied(cells))
        for at in np.flatnonzero(values == UNREADABLE)[:1]:
            raise Invalid.at(
                "file",
                f"{some_of([text_of(cells[at])])} in {place} is no number within float32. "
                "If it stands for no value, add it to `missing`.",
            )
        return values.astype(np.float32)


def lengths_of(x: NDArray[np.float32]) -> NDArray[np.intp]:
    """Of N×C×L: up to the last position that has a value in some channel."""
    return np.asarray((~np.isnan(x).all(axis=1) * np.arange(1, x.shape[2] + 1)).max(axis=1))


@dataclass
class Spool:
    """Recordings on disk, until the longest is known."""

    scratch: Scratch
    channels: int = 0

    def __post_init__(self) -> None:
        self._path = self.scratch.new_file()
        self.lengths: list[int] = []
        self.labels: list[str] = []

    def add(self, recordings: Iterator[Recording]) -> None:
        with self._path.open("ab") as file:
            for values, label, place in recordings:
                self.channels = self.channels or len(values)
                if len(values) != self.channels:
                    raise Invalid.at(
                        "file",
                        f"The signal in {place} has {counted(len(values), 'channel')}, not {self.channels}.",
                    )
                if not (length := int(lengths_of(values[None])[0])):
                    raise Invalid.at("file", f"The signal in {place} has no values.")
                file.write(values[:, :length].tobytes())
                check_unpacked_size(file.tell(), self.scratch.limits)
                self.lengths.append(length)
                self.labels.append(label)
        if not self.lengths:
            raise Invalid.at("file", "The file holds no signals. In a .ts file, they follow the line @data.")

    def chunks(self, length: int) -> Iterator[NDArray[np.float32]]:
        """Padded with NaN."""
        size = rows_in_a_chunk((self.channels, length))
        with self._path.open("rb") as file:
            for start in range(0, len(self.lengths), size):
                lengths = self.lengths[start : start + size]
                chunk = np.full((len(lengths), self.channels, length), np.nan, np.float32)
                for sample, own in zip(chunk, lengths, strict=True):
                    values = np.frombuffer(file.read(4 * self.channels * own), np.float32)
                    sample[:, :own] = values.reshape(self.channels, own)
                yield chunk
