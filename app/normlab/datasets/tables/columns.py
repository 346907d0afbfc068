"""Decides what each column holds, fits what its encoder needs, and warns of what will mislead a model."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column, DateOrder, DecimalMark, Reading
from normlab.datasets.labels import TRAIN
from normlab.datasets.names import in_natural_order, loosely, some_of
from normlab.datasets.tables.cells import is_symbol, text_of
from normlab.datasets.tables.dates import OrderEvidence
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder
from normlab.datasets.tables.survey import NUMBERS, WORDS, Survey
from normlab.datasets.tables.table import Table
from normlab.errors import Invalid

MOST_CATEGORIES = 1000
MOST_COUNTED = 200_000
MOST_LEVELS = 10
FEWEST_ROWS_TO_JUDGE = 10
SHARE_OF_DATES = 0.9


class ColumnFitter:
    """Looks at one column at a time, so memory grows with the rows but not with the columns."""

    def __init__(self, table: Table, split: NDArray[np.int8], reading: Reading, warnings: list[str]) -> None:
        self._table = table
        self._in_train = (split == TRAIN).tobytes()
        self._reading = reading
        self._warnings = warnings

    def fit(self, survey: Survey, is_text: bool) -> Column | None:
        """`is_text` if the file declares that it is. None if no row of train has a value."""
        if survey.name in self._reading.verbatim:
            return self._categories(survey)
        if column := self._times(survey):
            return column
        if not is_text and survey.is_mostly_numbers and self._holds_numbers(survey):
            return self._numbers(survey)
        if survey.of(*NUMBERS) and not survey.of(*WORDS) and not survey.is_mostly_numbers:
            examples = some_of([cells.example for cells in survey.of(*NUMBERS)], 3)
            self._warn(
                f"{survey.name!r} has numbers in several units, such as {examples}, so it holds categories."
            )
        elif is_text and not survey.strays and self._table.has_more_values_than(2 * MOST_LEVELS, survey.name):
            self._warn(f"The file declares {survey.name!r} to be text, so its numbers are categories.")
        return self._categories(survey)

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)

    def _holds_numbers(self, survey: Survey) -> bool:
        """Raises on a stray cell, unless the column makes sense as categories."""
        misfit = survey.misfit(self._reading.decimal)
        if misfit is None:
            return True
        if not survey.strays:
            raise misfit
        stray = some_of([survey.strays[0].example])
        if self._has_few_levels(survey):
            advice = " If that stands for no value, add it to `missing`." if survey.of(*WORDS) else ""
            self._warn(f"{survey.name!r} mixes a few numbers with {stray}, so it holds categories.{advice}")
        elif self._holds_codes(survey):
            self._warn(f"{survey.name!r} mixes numbers with text such as {stray}, so it holds categories.")
        else:
            raise misfit
        return False

    def _has_few_levels(self, survey: Survey) -> bool:
        """As in 2, 3, 4 and "5 or more", which lose nothing as categories."""
        most = MOST_LEVELS if is_symbol(survey.unit) else 3 * MOST_LEVELS
        return not self._table.has_more_values_than(
            min(most, survey.count(*NUMBERS, *WORDS) // 3), survey.name
        )

    def _holds_codes(self, survey: Survey) -> bool:
        """As tickets do. Text among measurements is one word or a few, while codes keep differing."""
        share = sum(cells.count for cells in survey.strays) / survey.count(*NUMBERS, *WORDS)
        are_whole = survey.count("whole") >= 0.9 * survey.count(*NUMBERS)
        strays: set[str] = set()
        for cell in filter(survey.is_stray, self._table.cells(survey.name)):
            strays.add(text_of(cell))
            if len(strays) > MOST_LEVELS:
                return are_whole or share >= 0.2
        return are_whole and share >= 0.05 and sum(bool(re.search("[0-9]", each)) for each in strays) > 1

    def _numbers(self, survey: Survey) -> Column:
        name = survey.name
        column = Column(name=name, type="number", unit=survey.unit)
        if survey.is_accounting and survey.of("dash"):
            self._warn(
                f"{name!r} is written as accountants do, so its dashes were read as 0. "
                "If they stand for no value, add - to `missing`."
            )
        values = ColumnEncoder(column, self._reading).whole_column(self._table)
        for row in np.flatnonzero(values == UNREADABLE)[:1]:
            raise Invalid.at(
                "file", f"The number in {self._table.place(row)} of {some_of([name])} is past float32."
            )
        present = values[~np.isnan(values)]
        if survey.count("whole") == len(present) and _are_row_numbers(name, present):
            self._warn(_identifier_warning(name))
        return column.model_copy(update={"missing": len(values) - len(present)})

    def _times(self, survey: Survey) -> Column | None:
        name, filled = survey.name, survey.count(*NUMBERS, *WORDS)
        if 2 * max(survey.count("date"), survey.count("clock")) <= filled:
            return None
        column = Column(name=name, type="number", time="clock")
        if survey.count("date") > survey.count("clock"):
            column = Column(name=name, type="number", time="date", origin=date.min)
        values = ColumnEncoder(column, self._reading).whole_column(self._table)
        unreadable = np.flatnonzero(values == UNREADABLE)
        if len(unreadable) > (1 - SHARE_OF_DATES) * filled + 1e-9:
            self._warn(
                f"{name!r} has dates or times, but too many other cells, so it holds categories. The first "
                f"is in {self._table.place(unreadable[0])}. If it stands for no value, add it to `missing`."
            )
            return None
        if len(unreadable):
            self._warn(
                f"In {name!r}, {len(unreadable):,} of the cells cannot be read as dates or times, "
                f"and count as missing. The first is in {self._table.place(unreadable[0])}."
            )
        present = values[np.isfinite(values)]
        origin = column.origin and date.fromordinal(max(1, int(present.min()) + 1))
        return column.model_copy(update={"origin": origin, "missing": len(values) - len(present)})

    def _categories(self, survey: Survey) -> Column | None:
        counts = _count(compress(map(text_of, self._table.cells(survey.name)), self._in_train))
        if not counts:
            return None
        kept = in_natural_order(category for category, _ in counts.most_common(MOST_CATEGORIES))
        self._warnings.extend(_category_warnings(survey.name, kept, len(counts), counts.total()))
        return Column(name=survey.name, type="category", categories=kept, missing=survey.count("missing"))


def usual_date_order(decimal: DecimalMark, delimiter: str | None) -> DateOrder:
    """Where decimal commas and semicolons are at home, the day comes first."""
    return "day-first" if decimal == "comma" or delimiter == "semicolon" else "month-first"


def find_date_orders(
    table: Table, names: Iterable[str], known: dict[str, DateOrder], usual: DateOrder, warnings: list[str]
) -> dict[str, DateOrder]:
    """For dates such as 01/02/2024: as the column shows, as is `known`, as others show, or as is `usual`."""
    evidence = {name: OrderEvidence(table.cells(name)) for name in names}
    orders = {name: order for name, found in evidence.items() if (order := found.order or known.get(name))}
    shown = set(orders.values())
    for name, found in evidence.items():
        if name in orders or not found.ambiguous:
            continue
        if len(shown) == 1:
            [orders[name]] = shown
            continue
        orders[name] = "day-first" if re.match(r"\d+\.", found.ambiguous) else usual
        other = "month-first" if orders[name] == "day-first" else "day-first"
        warnings.append(
            f"In {name!r}, dates such as {found.ambiguous!r} are ambiguous: the day or the month "
            f"could come first. They were read {orders[name]}. If that is wrong, set `date_order` to {other}."
        )
    return orders


def _count(cells: Iterator[str]) -> Counter[str]:
    """Past MOST_COUNTED different values, new ones are no longer taken in: none of them is frequent."""
    counts: Counter[str] = Counter()
    for cell in cells:
        if cell and (cell in counts or len(counts) < MOST_COUNTED):
            counts[cell] += 1
    return counts


def _category_warnings(name: str, kept: list[str], distinct: int, rows: int) -> list[str]:
    warnings = []
    if rows >= FEWEST_ROWS_TO_JUDGE and distinct >= 0.8 * rows:
        warnings.append(_identifier_warning(name))
    elif distinct > len(kept):
        warnings.append(
            f"{name!r} has {distinct:,} categories. Only the {len(kept):,} most frequent are told apart."
        )
    spellings = Counter(map(loosely, kept))
    if alike := [category for category in kept if len(category) > 1 and spellings[loosely(category)] > 1]:
        warnings.append(f"In {name!r}, {some_of(alike)} differ only in case or spelling, and are kept apart.")
    return warnings


def _are_row_numbers(name: str, values: NDArray[np.float64]) -> bool:
    """Whole numbers that never repeat identify rows, if they are packed densely or named so."""
    if len(values) < FEWEST_ROWS_TO_JUDGE or len(np.unique(values)) < len(values):
        return False
    return bool(np.ptp(values) / len(values) < 1.5 or re.search(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$", name))


def _identifier_warning(name: str) -> str:
    return f"{name!r} looks like an identifier: its values hardly ever repeat. Add it to `ignore`."
