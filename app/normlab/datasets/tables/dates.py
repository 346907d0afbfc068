"""Dates and times as people write them."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import date

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Cycle, DateOrder
from normlab.datasets.tables.cells import Cell

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?P<hour>\d{1,4}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
# With a year of two digits, dots and dashes need the zeros: 1.2.10 is a version.
_EITHER_ORDER = (
    r"(?=\d+/|\d\d\D\d\d\D|\d+\D+\d+\D+\d{4})"
    rf"(?P<first>\d\d?)(?P<mark>[-/]|\. ?)(?P<next>\d\d?)(?P=mark){_YEAR}"
)
_DATES = [
    re.compile(rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{day}(?:(?:T|,? +){_CLOCK})?", re.IGNORECASE)
    for day in (
        _EITHER_ORDER,
        r"(?P<year>[12]\d{3})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
        r"(?P<year>[12]\d{3})[-/](?P<month>\d\d)",
        rf"{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
        rf"{_MONTH}[- ]{_DAY},?[- ]{_YEAR}",
        rf"{_MONTH}[- ](?P<year>\d{{4}})",
    )
]
_TIME = re.compile(_CLOCK, re.IGNORECASE)


def parse_date(cell: Cell, order: DateOrder) -> float | None:
    """Days as `date.toordinal` counts them, with the time as their fraction: in UTC, if it names a zone."""
    match = (
        next(filter(None, (form.fullmatch(cell) for form in _DATES)), None) if isinstance(cell, str) else None
    )
    if match is None:
        return None
    parts = match.groupdict("")
    day, month = parts.get("day", "1"), parts.get("month", "")
    if "first" in parts:
        day, month = (
            (parts["first"], parts["next"]) if order == "day-first" else (parts["next"], parts["first"])
        )
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 1900 if year >= 69 else 2000  # As POSIX has it.
    try:
        days = date(
            year, int(month) if month.isdigit() else MONTHS.index(month.lower()) + 1, int(day)
        ).toordinal()
    except ValueError:
        return None
    return days + _hours(parts) / 24 if parts["hour"] else days


def parse_clock(cell: Cell) -> float | None:
    """A time of day or a duration, in hours."""
    match = _TIME.fullmatch(cell) if isinstance(cell, str) else None
    return _hours(match.groupdict("")) if match else None


def _hours(parts: dict[str, str]) -> float:
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "p")
    zone = int(parts["zone_hours"] or 0) + int(parts["zone_minutes"] or 0) / 60
    seconds = 60 * int(parts["minute"]) + float(parts["second"].replace(",", ".") or 0)
    return hour + seconds / 3600 + (zone if parts["sign"] == "-" else -zone)


class OrderEvidence:
    """What the dates of a column say about the order of day and month."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._votes: Counter[DateOrder] = Counter()
        self.ambiguous: str | None = None
        """The first date that reads both ways."""
        for cell in cells:
            if isinstance(cell, str) and (match := _DATES[0].fullmatch(cell)):
                first, second = int(match["first"]), int(match["next"])
                if (first > 12) != (second > 12):
                    self._votes["day-first" if first > 12 else "month-first"] += 1
                elif first != second:
                    self.ambiguous = self.ambiguous or cell

    @property
    def order(self) -> DateOrder | None:
        return self._votes.most_common(1)[0][0] if self._votes else None


def cycles_in(days: NDArray[np.floating]) -> list[Cycle]:
    """Those that these dates go round often enough to learn from. A season never seen would be a guess."""
    days = days[np.isfinite(days)]
    distinct = np.unique(np.floor(days))
    span = distinct[-1] - distinct[0] if len(distinct) else 0
    found: dict[Cycle, bool] = {
        "hour": len(np.unique(np.round(days % 1 * 24))) > 2,  # Summer time moves midnight by an hour.
        "weekday": span >= 14 and np.median(np.diff(distinct)) < 7,
        "season": span >= 330 and np.median(np.diff(distinct)) < 180,
    }
    return [cycle for cycle, is_found in found.items() if is_found]
