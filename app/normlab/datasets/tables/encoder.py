"""Turns cells into a model's numbers. An upload and new data both go through here, and nothing is fitted."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column, Reading
from normlab.datasets.labels import NO_CLASS
from normlab.datasets.tables.cells import DASHES, Cell, Lookup, Missing, is_blank, parse_number, unit_key
from normlab.datasets.tables.dates import parse_clock, parse_date
from normlab.datasets.tables.table import Batch, Table

UNREADABLE = math.inf
LARGEST = float(np.finfo(np.float32).max)


class ColumnEncoder:
    """Gives each cell its number or its category's index: NaN if it is missing, and else UNREADABLE."""

    def __init__(self, column: Column, reading: Reading) -> None:
        self.column = column
        self._decimal = reading.decimal
        self._date_order = reading.date_orders.get(column.name, "month-first")
        self._dash_is_zero = column.name in reading.dash_is_zero
        self._missing_numbers = [
            *Missing(reading.missing).numbers,
            *reading.missing_codes.get(column.name, ()),
        ]
        self._lookup = Lookup(column.categories or [], reading.decimal)

    def __call__(self, cells: Sequence[Cell]) -> NDArray[np.float64]:
        if self.column.categories is not None:
            return _each_distinct(self._category, cells)
        if self.column.time:
            return _each_distinct(self._time, cells)
        values = self._plain_numbers(cells)
        if values is None:
            values = _each_distinct(self._number, cells)
        values[np.isin(values, self._missing_numbers)] = math.nan
        values[np.abs(values) > LARGEST] = UNREADABLE
        return values

    def whole_column(self, table: Table) -> NDArray[np.float64]:
        name = self.column.name
        return np.concatenate([self(batch.columns[name]) for batch in table.batches([name])])

    def _plain_numbers(self, cells: Sequence[Cell]) -> NDArray[np.float64] | None:
        """Nearly every batch is plain, and spares the regular expression."""
        if self._decimal == "comma" and any("." in cell for cell in cells if isinstance(cell, str)):
            return None
        try:
            return np.array([math.nan if cell == "" else float(cell) for cell in cells])
        except ValueError:
            return None

    def _number(self, cell: Cell) -> float:
        number = parse_number(cell)
        if number is None:
            return 0.0 if self._dash_is_zero and cell in DASHES else _no_value(cell)
        if number.unit and unit_key(number.unit) != unit_key(self.column.unit):
            return UNREADABLE
        return number.value(self._decimal)

    def _time(self, cell: Cell) -> float:
        if self.column.origin is None:
            hours = parse_clock(cell)
            return _no_value(cell) if hours is None else hours
        days = parse_date(cell, self._date_order)
        return _no_value(cell) if days is None else days - self.column.origin.toordinal()

    def _category(self, cell: Cell) -> float:
        index = self._lookup.find(cell)
        return index if index is not None else math.nan if cell == "" else UNREADABLE


def _no_value(cell: Cell) -> float:
    return math.nan if is_blank(cell) else UNREADABLE


def _each_distinct(encode: Callable[[Cell], float], cells: Sequence[Cell]) -> NDArray[np.float64]:
    values = {cell: encode(cell) for cell in set(cells)}
    return np.array([values[cell] for cell in cells], np.float64)


def encode_columns(batch: Batch, encoders: Sequence[ColumnEncoder]) -> NDArray[np.float64]:
    columns = [with_other(encode(batch.columns[encode.column.name]), encode.column) for encode in encoders]
    return np.stack(columns, axis=1)


def with_other(values: NDArray[np.float64], column: Column) -> NDArray[np.float64]:
    return np.where(values == UNREADABLE, column.width - 1, values) if column.has_other else values


def as_inputs(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """A model takes what could not be read for missing."""
    return np.where(values == UNREADABLE, math.nan, values).astype(np.float32)


def label_encoder(name: str, classes: list[str], reading: Reading) -> ColumnEncoder:
    """Classes are read as categories are, and a regression's targets as numbers."""
    if classes:
        return ColumnEncoder(Column(name=name, type="category", categories=classes), reading)
    return ColumnEncoder(Column(name=name, type="number", unit=reading.label_unit), reading)


def as_labels(values: NDArray[np.float64], classes: list[str]) -> NDArray[Any]:
    return np.where(np.isfinite(values), values, NO_CLASS).astype(np.int64) if classes else as_inputs(values)
