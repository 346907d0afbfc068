"""Encodes new rows as the upload's were, and notes each row for which a prediction cannot be trusted."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column, Manifest, Reading
from normlab.datasets.new_data.encoded import Note, Report, Tally
from normlab.datasets.tables.cells import Cell, parse_number, text_of
from normlab.datasets.tables.encoder import (
    UNREADABLE,
    ColumnEncoder,
    as_inputs,
    as_labels,
    label_encoder,
    with_other,
)

PlaceOf = Callable[[int], str]
"""What a message calls a row of a chunk."""
Inputs = tuple[NDArray[np.float32], list[Note | None]]

# In widths of a column's range, counted from its ends.
SOMEWHAT_BEYOND, FAR_BEYOND = 0.1, 2
LONGEST_EXAMPLE = 200
MOST_NOTES = 3


@dataclass(frozen=True)
class Range:
    """What the dataset had in one column of numbers."""

    low: float
    high: float
    mean: float
    std: float

    def beyond(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """In widths. An amount in thousands can be near by that measure, so a hundredth counts as far."""
        width = self.high - self.low or max(abs(self.high), 1)
        distance = np.maximum(self.low - values, values - self.high) / width
        is_shrunken = (self.low > width / 50) & (values > 0) & (values < self.low / 100)
        return np.where(is_shrunken, math.inf, distance)

    def as_share(self, percent: float) -> float:
        """For 10% in a column of bare numbers. A workbook stores 0.1 for it, and a person may type 10."""
        usual = abs(self.mean) + 2 * self.std
        if usual <= 1.5 or usual > 20:
            return percent / 100 if usual <= 1.5 else percent
        fitting = [value for value in {percent / 100, percent} if self.low <= value <= self.high]
        return fitting[0] if len(fitting) == 1 else UNREADABLE


def _ranges(manifest: Manifest) -> list[Range]:
    """Formats before 3 have none, but no value of n lies more than √n deviations from their mean."""
    scaling = manifest.scaling
    reach = math.sqrt(manifest.splits.train) * np.array(scaling.std)
    low, high = (
        scaling.low or (scaling.mean - reach).tolist(),
        scaling.high or (scaling.mean + reach).tolist(),
    )
    return list(map(Range, low, high, scaling.mean, scaling.std))


class RowEncoder:
    def __init__(
        self, manifest: Manifest, reading: Reading, report: Report, *, from_workbook: bool = False
    ) -> None:
        self._classes = manifest.classes
        self._columns = [ColumnEncoder(column, reading) for column in manifest.columns]
        self._ranges = _ranges(manifest) if manifest.columns else []
        self._label = label_encoder(manifest.label or "", manifest.classes, reading)
        self._decimal, self._from_workbook = reading.decimal, from_workbook
        self._report = report

    def inputs(self, columns: Iterable[Sequence[Cell]], place_of: PlaceOf) -> Inputs:
        """A refused row's faulty cells become NaN, so that they cannot disturb the rest of its batch."""
        encoded, found = [], dict[int, list[Note]]()
        is_empty: NDArray[np.bool] = np.array(True)
        for encoder, known, cells in zip(self._columns, self._ranges, columns, strict=True):
            column, values = encoder.column, encoder(cells)
            is_empty = is_empty & np.isnan(values)
            if column.type == "number" and not column.time:
                self._read_percentages(column, known, cells, values)
            for rows, tallies, words, refuses in self._faults(column, known, values):
                for row in rows:
                    text = f"{column.name}: {text_of(cells[row])[:60]} {words}"
                    found.setdefault(row, []).append(Note(text, refuses))
                if tallies is not None and (
                    tally := _counted(tallies.get(column.name), cells, rows, place_of)
                ):
                    tallies[column.name] = tally
                if refuses:
                    values[rows] = math.nan
            encoded.append(with_other(values, column))
        for row in np.flatnonzero(is_empty).tolist():
            found[row] = [Note("the row has no values", refuses=True)]
            self._report.empty_rows += 1
        x = as_inputs(np.stack(encoded, axis=1))
        return x, [_joined(found[row]) if row in found else None for row in range(len(x))]

    def labels(self, cells: Sequence[Cell], place_of: PlaceOf) -> NDArray[Any]:
        values = self._label(cells)
        rows = _where(values == UNREADABLE)
        self._report.unknown_labels = _counted(self._report.unknown_labels, cells, rows, place_of)
        return as_labels(values, self._classes)

    def _read_percentages(
        self, column: Column, known: Range, cells: Sequence[Cell], values: NDArray[np.float64]
    ) -> None:
        if not column.unit:
            for row in _where(values == UNREADABLE):
                if (number := parse_number(cells[row])) and number.unit == "%":
                    values[row] = known.as_share(number.value(self._decimal))
        elif column.unit == "%":
            unitless = {cell for cell in set(cells) if (number := parse_number(cell)) and not number.unit}
            bare = np.array([cell in unitless for cell in cells]) & np.isfinite(values)
            as_shares, as_written = (np.abs(scale * values[bare] - known.mean).sum() for scale in (100, 1))
            if as_shares < as_written and (known.beyond(100 * values[bare]) <= SOMEWHAT_BEYOND).all():
                # A workbook stores a cell that shows 52% as 0.52. Elsewhere 0.52 could be either.
                values[bare] = 100 * values[bare] if self._from_workbook else UNREADABLE

    def _faults(
        self, column: Column, known: Range, values: NDArray[np.float64]
    ) -> list[tuple[list[int], dict[str, Tally] | None, str, bool]]:
        """Each kind's rows, where they are counted, the words for it, and whether it refuses a row."""
        unreadable, report = _where(values == UNREADABLE), self._report
        if column.type == "category":
            counts_as = "one of the rare categories" if column.has_other else "missing"
            return [(unreadable, report.unseen, f"is unknown to the model, and counts as {counts_as}", False)]
        beyond = known.beyond(np.where(values == UNREADABLE, math.nan, values))
        somewhat = (beyond > SOMEWHAT_BEYOND) & (beyond <= FAR_BEYOND)
        expected = {"date": "a date", "clock": "a time", None: f"a {column.meaning.replace(',', '')}"}[
            column.time
        ]
        usual = "" if column.time else f", whose mean is {known.mean:.4g}"
        return [
            (unreadable, report.unreadable, f"cannot be read as {expected}", True),
            (_where(beyond > FAR_BEYOND), report.far, f"is far beyond the dataset's values{usual}", True),
            (_where(somewhat), None, "is somewhat beyond the dataset's values", False),
        ]


def _where(mask: NDArray[np.bool]) -> list[int]:
    return list(np.flatnonzero(mask).tolist())


def _joined(notes: list[Note]) -> Note:
    """The reasons for a refusal, if there are any."""
    shown = [note for note in notes if note.refuses] or notes
    more = f"; and {len(shown) - MOST_NOTES} more" if len(shown) > MOST_NOTES else ""
    return Note("; ".join(note.text for note in shown[:MOST_NOTES]) + more, shown[0].refuses)


def _counted(tally: Tally | None, cells: Sequence[Cell], rows: list[int], place_of: PlaceOf) -> Tally | None:
    if rows:
        example = text_of(cells[rows[0]])[:LONGEST_EXAMPLE]
        tally = tally or Tally(count=0, example=example, place=place_of(rows[0]))
        tally.count += len(rows)
    return tally
