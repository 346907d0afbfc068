"""Decides what each column holds: numbers, times or categories."""

import re
from collections.abc import Iterable
from datetime import date

import numpy as np

from normlab.datasets.format import Column, DateOrder, Reading
from normlab.datasets.names import some_of, words_of
from normlab.datasets.tables.cells import is_symbol, text_of
from normlab.datasets.tables.dates import OrderEvidence
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder
from normlab.datasets.tables.number_formats import NUMBERS, WORDS, Survey
from normlab.datasets.tables.table import Table
from normlab.errors import Invalid

MOST_LEVELS = 10
SHARE_OF_DATES = 0.9
# 1970 to 2050, as Excel counts days.
FIRST_SERIAL, LAST_SERIAL = 25_569, 54_789


def category_column(name: str) -> Column:
    """Its categories are found once the rows are split."""
    return Column(name=name, type="category", categories=[])


class ColumnTyper:
    """Looks at one column at a time, so memory grows with the rows but not with the columns."""

    def __init__(self, table: Table, reading: Reading, warnings: list[str]) -> None:
        self._table = table
        self._reading = reading
        self._warnings = warnings

    def column_of(self, survey: Survey, is_text: bool) -> Column:
        """`is_text` if the file declares that it is."""
        if survey.name in self._reading.verbatim:
            return category_column(survey.name)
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
        return category_column(survey.name)

    def warn_of_serials(self, name: str) -> None:
        """They stay numbers, since programs count days from different years and a file does not say which."""
        if words_of(name)[-1:] not in (["date"], ["datetime"]):
            return
        values = ColumnEncoder(Column(name=name, type="number"), self._reading).whole_column(self._table)
        values = values[np.isfinite(values)]
        if len(values) and values.min() >= FIRST_SERIAL and values.max() <= LAST_SERIAL:
            self._warn(
                f"{name!r} has numbers such as {values[0]:.0f}, which is how Excel counts days. They were "
                "read as plain numbers. If they are dates, format them so, to get their weekday and season."
            )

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
        if survey.is_accounting and survey.of("dash"):
            self._warn(
                f"{survey.name!r} is written as accountants do, so its dashes were read as 0. "
                "If they stand for no value, add - to `missing`."
            )
        self.warn_of_serials(survey.name)
        return Column(name=survey.name, type="number", unit=survey.unit)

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
        if column.origin:  # Not the earliest date itself, which may be one person's birthday.
            year = date.fromordinal(max(1, int(values[np.isfinite(values)].min()) + 1)).year
            return column.model_copy(update={"origin": date(year, 1, 1)})
        return column


def find_date_orders(table: Table, names: Iterable[str], known: dict[str, DateOrder]) -> dict[str, DateOrder]:
    """For dates such as 01/02/2024: as the column shows, as is `known`, or as others show. Else it asks."""
    evidence = {name: OrderEvidence(table.cells(name)) for name in names}
    orders = {name: order for name, found in evidence.items() if (order := found.order or known.get(name))}
    shown = set(orders.values())
    for name, found in evidence.items():
        if name in orders or not found.ambiguous:
            continue
        if len(shown) == 1:
            [orders[name]] = shown
        elif re.match(r"\d+\.", found.ambiguous):  # Where dates have dots, the day comes first.
            orders[name] = "day-first"
        else:
            raise Invalid.at(
                "date_order",
                f"In {name!r}, dates such as {found.ambiguous!r} could have the day or the month first. "
                "Set `date_order` to day-first or month-first.",
            )
    return orders
