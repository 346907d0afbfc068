"""Sorts every cell of a table by how it is written, to tell numbers from text and find the decimal mark."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from normlab.datasets.format import DecimalMark
from normlab.datasets.names import some_of
from normlab.datasets.tables.cells import (
    DASHES,
    PADDED_DASH,
    Cell,
    is_blank,
    is_symbol,
    parse_number,
    text_of,
    unit_key,
)
from normlab.datasets.tables.dates import parse_clock, parse_date
from normlab.datasets.tables.table import Batch, Table
from normlab.errors import Invalid

# "point" and "comma" read only with that decimal mark, "either" is 1.234, and a "fraction" needs no mark.
Form = Literal[
    "missing", "blank", "dash", "whole", "fraction", "point", "comma", "either", "date", "clock", "text"
]
NUMBERS: tuple[Form, ...] = ("whole", "fraction", "point", "comma", "either")
WORDS: tuple[Form, ...] = ("date", "clock", "text")
MOST_STYLES = 100
# Amounts in these have no three decimals, and are written with a decimal point where they are at home.
POINT_CURRENCIES = frozenset(
    {"$", "US$", "USD", "£", "GBP", "¥", "JPY", "₹", "INR", "Rs", "Rs.", "₩", "₱", "฿"}
)

# 27.05 and 93.01 are both 11.01. A column has few such shapes, and each is parsed only once.
_TO_SHAPE = str.maketrans("23456789", "11111111")


class Style(NamedTuple):
    form: Form
    unit: str = ""
    is_zero: bool = False
    is_accounting: bool = False


@dataclass
class Cells:
    """The cells of one column that are written alike, and the first of them."""

    style: Style
    count: int
    example: str
    place: str

    def __str__(self) -> str:
        return f"{some_of([self.example])} in {self.place}"


class Survey:
    """One column's cells, by style."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._groups: dict[Style, Cells] = {}

    def add(self, batch: Batch) -> None:
        cells = batch.columns[self.name]
        shapes = _shapes(cells)
        for shape, count in Counter(shapes).items():
            style = _style_of(shape)
            if style not in self._groups and style.unit and len(self._groups) > MOST_STYLES:
                style = Style("text")
            if style not in self._groups:
                row = shapes.index(shape)
                self._groups[style] = Cells(
                    style, 0, text_of(cells[row]), f"{batch.place(row)} of {self.name!r}"
                )
            self._groups[style].count += count

    def of(self, *forms: Form) -> list[Cells]:
        return [group for group in self._groups.values() if group.style.form in forms]

    def count(self, *forms: Form) -> int:
        return sum(group.count for group in self.of(*forms))

    @cached_property
    def unit(self) -> str:
        """The commonest."""
        counts: Counter[str] = Counter()
        for group in self.of(*NUMBERS):
            counts[group.style.unit] += 0 if group.style.is_zero and not group.style.unit else group.count
        return max(counts, key=lambda unit: counts[unit], default="")

    @property
    def strays(self) -> list[Cells]:
        """What is neither missing nor a number like the others."""
        return [group for group in self.of(*NUMBERS, *WORDS) if self._is_stray(group.style)]

    def is_stray(self, cell: Cell) -> bool:
        return self._is_stray(_style_of(_shapes([cell])[0]))

    def _is_stray(self, style: Style) -> bool:
        if style.form not in NUMBERS:
            return style.form in WORDS
        return not (self._has_usual_unit(style) or (is_symbol(style.unit) and is_symbol(self.unit)))

    def _has_usual_unit(self, style: Style) -> bool:
        return unit_key(style.unit) == unit_key(self.unit) or (style.is_zero and not style.unit)

    @property
    def is_mostly_numbers(self) -> bool:
        return self.count(*NUMBERS, *WORDS) > 2 * sum(group.count for group in self.strays)

    @property
    def is_accounting(self) -> bool:
        """Then a dash is 0. It shows in money, in negatives in brackets, or in Excel's padded dash."""
        is_money = is_symbol(self.unit) and self.unit not in ("", "%")
        return is_money or any(style.is_accounting for style in self._groups)

    def misfit(self, decimal: DecimalMark) -> Invalid | None:
        """What keeps a column of mostly numbers from being read as numbers."""
        way_out = "add the column to `categorical` or `ignore`"
        for cells in self.of(*WORDS):
            return Invalid.at(
                "file",
                f"{cells} is no number, unlike most of the column. "
                f"Fix it, add it to `missing`, or {way_out}.",
            )
        for cells in self.of("comma" if decimal == "point" else "point"):
            return Invalid.at(
                "decimal",
                f"{cells} has no decimal {decimal}, unlike other numbers of the table. "
                f"Fix it, set `decimal`, or {way_out}.",
            )
        for cells in self.of(*NUMBERS):
            if not self._has_usual_unit(cells.style):
                usual = next(each.example for each in self.of(*NUMBERS) if each.style.unit == self.unit)
                return Invalid.at("file", f"{cells} has another unit than {usual!r}. Fix it, or {way_out}.")
        return None


def _shapes(cells: Sequence[Cell]) -> list[Cell]:
    return [
        cell.translate(_TO_SHAPE) if isinstance(cell, str) else (cell % 1 and 0.5) + (cell != 0)
        for cell in cells
    ]


@lru_cache(2**14)
def _style_of(shape: Cell) -> Style:
    if number := parse_number(shape):
        plain: Form = "whole" if number.value("point").is_integer() else "fraction"
        form: Form = plain if number.form == "plain" else number.form
        return Style(form, number.unit, number.value("point") == 0, number.is_accounting)
    if shape in DASHES:
        return Style("dash", is_accounting=shape == PADDED_DASH)
    if is_blank(shape):
        return Style("blank" if shape else "missing")
    if parse_date(shape, "day-first") is not None:
        return Style("date")
    return Style("text" if parse_clock(shape) is None else "clock")


def survey_columns(table: Table, names: Iterable[str]) -> Mapping[str, Survey]:
    surveys = {name: Survey(name) for name in names}
    for batch in table.batches(surveys):
        for survey in surveys.values():
            survey.add(batch)
    return surveys


def evident_decimal_mark(numeric: Sequence[Survey]) -> DecimalMark | None:
    """The mark of most of the numbers that read only one way."""
    points = sum(survey.count("point") for survey in numeric)
    commas = sum(survey.count("comma") for survey in numeric)
    return None if not points + commas else "point" if points >= commas else "comma"


def assumed_decimal_mark(numeric: Sequence[Survey], delimiter: str | None) -> DecimalMark:
    """For a table in which no number shows its mark. Asks where a guess could be wrong a thousandfold."""
    ambiguous = [cells for survey in numeric for cells in survey.of("either")]
    has_dollars = any("," in cells.example and cells.style.unit in POINT_CURRENCIES for cells in ambiguous)
    if has_dollars and delimiter != "semicolon":
        return "point"
    for cells in ambiguous:
        if "," in cells.example or delimiter in ("semicolon", "tab", "pipe"):
            raise Invalid.at(
                "decimal",
                f"{cells} could have a decimal mark or a thousands mark. Set `decimal` to point or comma.",
            )
    return "point"
