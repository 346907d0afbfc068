"""When a row is from, how far apart the rows are, and which times come next."""

import calendar
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column, DateOrder, Reading, TimePart, Timing
from normlab.datasets.names import some_of, word_set, words_of
from normlab.datasets.tables.cells import Cell, is_blank, parse_number, text_of
from normlab.datasets.tables.dates import parse_clock, parse_date
from normlab.datasets.tables.encoder import ColumnEncoder
from normlab.datasets.tables.table import Batch
from normlab.errors import Invalid
from normlab.text import counted

ROWS_JUDGED = 200
DAY = 86_400
MONTH = 365.25 * DAY / 12
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
COUNTER_WORDS = word_set("t time timestamp date step timestep period year yr quarter month week day hour ds")
PART_NAMES: dict[TimePart, frozenset[str]] = {
    "year": word_set("year yr yyyy"),
    "month": word_set("month mnth mo mon"),
    "day": word_set("day dd"),
    "hour": word_set("hour hr hh"),
    "minute": word_set("minute"),
}
_PACKED_DATE = re.compile(r"((?:1[89]|20)\d\d)M?(0[1-9]|1[0-2])([0-3]\d)?")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])|Q([1-4])[- /]?(\d{4})", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"^(\d{4})[- ]([A-Za-z]{3,9})$")
_ZONE = re.compile(r":\d\d(?:[.,]\d+)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$")


def find_time(batch: Batch, wanted: str | None, groups: Sequence[str]) -> dict[TimePart, str]:
    """The columns that give the time together, judged by the first rows. Empty if none does."""
    filled = {
        name: cells
        for name, column in batch.columns.items()
        if name not in groups and (cells := [cell for cell in column[:ROWS_JUDGED] if not is_blank(cell)])
    }

    def mostly(test: Callable[[Cell], bool]) -> list[str]:
        return [name for name, cells in filled.items() if 2 * sum(map(test, cells)) > len(cells)]

    dates = mostly(lambda cell: any(_days(cell, order) for order in ("day-first", "month-first")))
    numbers = mostly(lambda cell: (number := parse_number(cell)) is not None and not number.unit)
    # 20240131 is a date only if its column is named so, since it could be an amount.
    dates = [name for name in dates if name not in numbers or name == wanted or _is_named_as_time(name)]
    dates = [name for name in dates if name not in numbers or all(map(_is_packed, filled[name]))]
    parts = {
        part: name for part, words in PART_NAMES.items() for name in filled if words_of(name) in _each(words)
    }
    if len(dates) > 1 and not wanted:
        raise Invalid.at("time", f"Set `time` to the column that orders the rows: one of {some_of(dates)}.")
    if dates and wanted in (None, *dates):
        date = wanted or dates[0]
        days = [row for row in zip(*(batch.columns[name] for name in [date, *groups]), strict=True) if row[0]]
        if len(set(days)) == len(days) or any(":" in text_of(cell) for cell in filled[date]):
            return {"date": date}
        if clocks := mostly(lambda cell: parse_clock(cell) is not None):
            return {"date": date, "clock": clocks[0]}
        return {"date": date, **{part: name for part, name in parts.items() if part in ("hour", "minute")}}
    if {"year", "month"} <= parts.keys() and wanted in (None, *parts.values()):
        return parts
    if wanted and wanted not in numbers:
        example = some_of([text_of(cell) for cell in filled.get(wanted, [""])], 1)
        raise Invalid.at("time", f"{wanted!r} holds neither dates nor numbers, but {example}.")
    counters = [wanted] if wanted else [name for name in numbers if _counts(name, batch, groups)]
    counters += [name for name in numbers if not groups and _is_evenly_spaced(filled[name])]
    return {"number": counters[0]} if counters else {}


def _each(words: frozenset[str]) -> list[list[str]]:
    return [[word] for word in words]


def _is_packed(cell: Cell) -> bool:
    return _PACKED_DATE.fullmatch(text_of(cell)) is not None


def _is_named_as_time(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (len(words) == 1 or words[0] == "time") and words[0] in COUNTER_WORDS


def _counts(name: str, batch: Batch, groups: Sequence[str]) -> bool:
    """An hour of the day keeps coming back, and is an input. A year is the time even if it repeats."""
    moments = list(zip(*(batch.columns[each] for each in [name, *groups]), strict=True))
    is_cyclic = words_of(name)[:1] in _each(word_set("quarter month week day hour"))
    return _is_named_as_time(name) and not (is_cyclic and len(set(moments)) < 0.9 * len(moments))


def _is_evenly_spaced(cells: Sequence[Cell]) -> bool:
    numbers = [number.value("point") for number in map(parse_number, cells) if number]
    gaps = np.diff(numbers)
    is_monotonic = len(gaps) >= 10 and abs(np.sign(gaps).sum()) == len(gaps)
    return bool(is_monotonic and np.isclose(gaps, np.median(gaps)).mean() > 0.9)


def has_zone(batch: Batch, parts: dict[TimePart, str]) -> bool:
    return any(_ZONE.search(text_of(batch.columns[name][0])) for name in parts.values())


def _days(cell: Cell, order: DateOrder) -> float | None:
    text = text_of(cell)
    if packed := _PACKED_DATE.fullmatch(text):
        text = "-".join(filter(None, packed.groups()))
    elif quarter := _QUARTER.fullmatch(text):
        text = f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2:02}"
    return parse_date(_YEAR_FIRST.sub(r"\2 \1", text), order)


def read_times(batch: Batch, parts: dict[TimePart, str], reading: Reading) -> NDArray[np.float64]:
    """Seconds since 1970, or the column's own numbers."""

    def numbers(part: TimePart) -> NDArray[np.float64]:
        column = Column(name=parts[part], type="number", time="clock" if part == "clock" else None)
        return ColumnEncoder(column, reading)(batch.columns[column.name])

    if "number" in parts:
        times = numbers("number")
    else:
        cells = batch.columns[parts["date"]] if "date" in parts else _joined_dates(batch, parts)
        order = reading.date_orders.get(parts.get("date", ""), "month-first")
        days = {cell: _days(cell, order) or math.nan for cell in set(cells)}
        times = (np.array([days[cell] for cell in cells]) - EPOCH.toordinal()) * DAY
        units: dict[TimePart, int] = {"clock": 3600, "hour": 3600, "minute": 60}
        times = (times + sum(numbers(part) * unit for part, unit in units.items() if part in parts)).round(3)
    for row in np.flatnonzero(~np.isfinite(times))[:1].tolist():
        written = " ".join(text_of(batch.columns[name][row]) for name in parts.values()).strip()
        raise Invalid.at(
            "time",
            f"In {batch.place(row)}, {some_of(list(parts.values()))} gives no time"
            f"{f', but {some_of([written])}' if written else ''}. Fix or remove that row.",
        )
    return times


def _joined_dates(batch: Batch, parts: dict[TimePart, str]) -> list[Cell]:
    years, months = batch.columns[parts["year"]], batch.columns[parts["month"]]
    days = batch.columns[parts["day"]] if "day" in parts else ["1"] * len(years)
    rows = (map(text_of, row) for row in zip(years, months, days, strict=True))
    return [f"{y}-{m}-{d}" if m.isdigit() else f"{d} {m} {y}" for y, m, d in rows]


def find_spacing(timing: Timing, gaps: Counter[float], has_weekends: bool) -> Timing:
    """From how often each distance between neighbouring rows occurs."""
    if not gaps:
        return timing
    step, count = max(gaps.items(), key=lambda pair: (pair[1], -pair[0]))
    if count < gaps.total() / 10:  # The clock jitters.
        ordered = sorted(gaps)
        step = ordered[np.searchsorted(np.cumsum([gaps[gap] for gap in ordered]), gaps.total() / 2)]
    if timing.unit == "numbers":
        return timing.model_copy(update={"step": step})
    months = round(step / MONTH)
    is_in_days = months == 1 and (step == 28 * DAY or len(gaps) == 1)  # As every four weeks is.
    if months and abs(step - months * MONTH) < 3 * DAY and not is_in_days:
        return timing.model_copy(update={"unit": "months", "step": months})
    if step == DAY and not has_weekends and gaps.total() >= 10:
        return timing.model_copy(update={"unit": "weekdays", "step": 1})
    return timing.model_copy(update={"step": step})


def weekdays_of(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """0 is Monday."""
    return (times // DAY + 3) % 7


def steps_between(timing: Timing, times: NDArray[np.float64]) -> NDArray[np.float64]:
    """From each time to the next. Not rounded."""
    if timing.unit == "weekdays":
        times = (times // DAY + 3) // 7 * 5 + weekdays_of(times).clip(max=4.5)
    return np.diff(times) / (timing.step * (MONTH if timing.unit == "months" else 1))


def later(timing: Timing, time: float, steps: int) -> float:
    if timing.unit == "weekdays":
        weekday = np.busday_offset(np.datetime64(int(time // DAY), "D"), steps, roll="backward")
        return float(weekday.astype(np.int64) * DAY + time % DAY)
    if timing.unit != "months":
        return time + steps * timing.step
    start = EPOCH + timedelta(seconds=time)
    year, month = divmod(12 * start.year + start.month - 1 + steps * int(timing.step), 12)
    last = calendar.monthrange(year, month + 1)[1]
    day = last if (start + timedelta(days=1)).day == 1 else min(start.day, last)
    return (start.replace(year=year, month=month + 1, day=day) - EPOCH).total_seconds()


def show_time(timing: Timing, time: float) -> str:
    if timing.unit == "numbers":
        return f"{time:.15g}"
    text = (EPOCH + timedelta(seconds=round(time, 3))).replace(tzinfo=None).isoformat(" ")
    if timing.is_utc:
        return f"{text}Z"
    is_daily = timing.unit != "seconds" or timing.step % DAY == 0
    return text.removesuffix(" 00:00:00") if is_daily else text


def show_step(timing: Timing) -> str:
    if timing.unit == "numbers":
        return f"{timing.step:g}"
    if timing.unit != "seconds":
        return counted(int(timing.step), timing.unit[:-1])
    for name, seconds in (("day", DAY), ("hour", 3600), ("minute", 60), ("second", 1)):
        if timing.step % seconds == 0:
            return counted(int(timing.step // seconds), name)
    return f"{timing.step:g} seconds"


def season_of(timing: Timing) -> int | None:
    """The steps in a day, or else in a week, or else in a year."""
    periods = {"seconds": (DAY, 7 * DAY, 364 * DAY), "weekdays": (5,), "months": (12,), "numbers": ()}
    fitting = (
        period for period in periods[timing.unit] if period > timing.step and period % timing.step == 0
    )
    return next((int(period // timing.step) for period in fitting), None)
