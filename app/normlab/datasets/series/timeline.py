"""Sorts a table's rows by series and time, and lays them on even steps. It holds only a block in memory."""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import SPLITS, Column, Reading, Timing
from normlab.datasets.labels import TEST, TRAIN, VAL
from normlab.datasets.names import some_of
from normlab.datasets.series import times
from normlab.datasets.tables.cells import text_of
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder, as_inputs, encode_columns
from normlab.datasets.tables.table import Table
from normlab.datasets.writer import rows_in_a_chunk
from normlab.errors import Invalid

# Of a step. A clock that jitters, or changes to summer time, stays within it.
TOLERANCE = 0.25
NEAR_STEPS = 4


class Steps(NamedTuple):
    """Consecutive steps of one series. A skipped one has NaN, and the split of the next row."""

    values: NDArray[np.float32]
    """Steps × channels."""
    times: NDArray[np.float64]
    splits: NDArray[np.int8]


@dataclass(frozen=True)
class _Rows:
    times: NDArray[np.float64]
    numbers: list[int]
    splits: NDArray[np.int8]
    values: NDArray[np.float32]


class Timeline:
    """SQLite does the sorting, on disk. Close it after use."""

    def __init__(self, table: Table, columns: Sequence[Column], timing: Timing, reading: Reading) -> None:
        self.timing, self._table, self._columns = timing, table, columns
        self.missing = np.zeros(len(columns), np.int64)
        self._series: dict[tuple[str, ...], int] = {}
        self._database = sqlite3.connect(table.scratch.new_file())
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE rows (series, time, number, split, cells, PRIMARY KEY (series, time, number))"
            " WITHOUT ROWID"
        )
        try:
            self._insert(reading)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    @property
    def series(self) -> list[tuple[str, ...]]:
        """Each one's cells in the columns of the group, in the order in which they first appear."""
        return list(self._series)

    def _insert(self, reading: Reading) -> None:
        encoders = [ColumnEncoder(column, reading) for column in self._columns]
        done, lengths = 0, Counter[int]()
        for batch in self._table.batches():
            count = len(batch.lines)
            for name in self.timing.groups:
                if "" in (names := batch.columns[name]):
                    raise Invalid.at("group", f"{name!r} names no series in {batch.place(names.index(''))}.")
            keys = zip(*(map(text_of, batch.columns[name]) for name in self.timing.groups), strict=True)
            series = [self._series.setdefault(key, len(self._series)) for key in list(keys) or [()] * count]
            if self.timing.parts:
                moments = times.read_times(batch, self.timing.parts, reading).tolist()
            else:
                moments = [lengths.update([each]) or lengths[each] for each in series]
            values = encode_columns(batch, encoders)
            is_number = [column.type == "number" for column in self._columns]
            for row, at in np.argwhere((values == UNREADABLE) & is_number)[:1].tolist():
                name = self._columns[at].name
                raise Invalid.at(
                    "file",
                    f"{some_of([text_of(batch.columns[name][row])])} in {batch.place(row)} of {name!r} "
                    f"cannot be read as a {self._columns[at].meaning}. Fix it, or add it to `missing`.",
                )
            self.missing += np.isnan(values).sum(axis=0)
            cells = map(np.ndarray.tobytes, as_inputs(values))
            rows = zip(series, moments, range(done, done + count), batch.splits, cells, strict=True)
            self._database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", rows)
            done += count

    def _rows(self, series: int) -> Iterator[_Rows]:
        """In blocks, each of which starts with the last row of the one before."""
        query = "SELECT time, number, split, cells FROM rows WHERE series = ? ORDER BY time, number"
        cursor, last = self._database.execute(query, [series]), list[Any]()
        while rows := cursor.fetchmany(rows_in_a_chunk([32 + sum(each.width for each in self._columns)])):
            moments, numbers, splits, cells = zip(*last, *rows, strict=True)
            values = np.frombuffer(b"".join(cells), np.float32).reshape(len(cells), -1)
            yield _Rows(np.array(moments, np.float64), list(numbers), np.array(splits, np.int8), values)
            last = rows[-1:]

    def find_spacing(self) -> None:
        gaps, has_weekends = Counter[float](), False
        for rows in itertools.chain.from_iterable(map(self._rows, range(len(self._series)))):
            found, counts = np.unique(np.diff(rows.times), return_counts=True)
            for gap, count in zip(found[found > 0].tolist(), counts[found > 0].tolist(), strict=True):
                gaps[float(f"{gap:.8g}")] += count
            has_weekends |= bool((times.weekdays_of(rows.times) >= 5).any())
        self.timing = times.find_spacing(self.timing, gaps, has_weekends)

    def hold_out(self, shares: Sequence[float], fewest: int) -> bool:
        """Makes each split that the rows lack from the latest times of the one before. False if none does."""
        sizes = dict(self._database.execute("SELECT split, count(DISTINCT time) FROM rows GROUP BY split"))
        for split in (TEST, VAL):
            if split not in sizes:
                source = VAL if split == TEST and VAL in sizes else TRAIN
                size = sizes[VAL] // 2 if source == VAL else max(round(shares[split] * sizes[TRAIN]), fewest)
                self._database.execute(
                    "UPDATE rows SET split = :split WHERE split = :source AND time >= (SELECT time FROM rows"
                    " WHERE split = :source GROUP BY time ORDER BY time DESC LIMIT 1 OFFSET :size - 1)",
                    {"split": split, "source": source, "size": size},
                )
        return len(sizes) < len(SPLITS)

    def steps(self, series: int, longest_gap: int) -> Iterator[Steps]:
        """A gap is cut to `longest_gap` steps, so that one wrong year cannot fill the disk."""
        for index, rows in enumerate(self._rows(series)):
            ends = np.append(0, np.cumsum(self._distances(rows, series).clip(max=longest_gap + 1)))
            channels = _as_channels(rows.values, self._columns)
            size = rows_in_a_chunk(channels.shape[1:])
            for start in range(int(index > 0), int(ends[-1]) + 1, size):
                places = np.arange(start, min(start + size, ends[-1] + 1))
                at = np.searchsorted(ends, places)
                is_row = ends[at] == places
                values = np.where(is_row[:, None], channels[at], np.float32("nan"))
                yield Steps(values, np.where(is_row, rows.times[at], np.nan), rows.splits[at])

    def _distances(self, rows: _Rows, series: int) -> NDArray[np.int64]:
        """In steps, from each row to the next."""
        exact = times.steps_between(self.timing, rows.times)
        steps = exact.round()
        is_uneven = (np.abs(exact - steps) > TOLERANCE) & (steps <= NEAR_STEPS)
        for at in np.flatnonzero((steps == 0) | is_uneven | (np.diff(rows.splits) < 0))[:1].tolist():
            first, second = (times.show_time(self.timing, time) for time in rows.times[at : at + 2].tolist())
            places = " and ".join(map(self._table.place, sorted(rows.numbers[at : at + 2])))
            of = f" of {some_of([', '.join(self.series[series])])}" if self.timing.groups else ""
            if rows.times[at] == rows.times[at + 1]:
                raise Invalid.at("time", f"The time {first}{of} is in {places}. {self._on_repeats()}")
            if steps[at] and not is_uneven[at]:
                raise Invalid.at(
                    "split",
                    f"{first}{of} is in {SPLITS[rows.splits[at]]}, and the later {second} in "
                    f"{SPLITS[rows.splits[at + 1]]} ({places}). A forecast's splits must follow each other "
                    "in time. Set `split` to time, and normlab makes them.",
                )
            raise Invalid.at(
                "time",
                f"A step of this series is {times.show_step(self.timing)}, but {first}{of} is followed by "
                f"{second} ({places}). Resample the rows to even steps.",
            )
        return steps.clip(max=2**31).astype(np.int64)

    def _on_repeats(self) -> str:
        advice = "Keep one of these rows, or give the times their zone if the clocks went back."
        if self.timing.groups:
            return advice
        texts = some_of([column.name for column in self._columns if column.type == "category"], 3)
        return (
            f"{advice} If the table holds several series, set `group` to the column that names them"
            f"{f', such as {texts}' if texts else ''}."
        )


def _as_channels(values: NDArray[np.float32], columns: Sequence[Column]) -> NDArray[np.float32]:
    """A category becomes a channel of 0 and 1."""
    channels = [
        cells if column.categories is None else np.where(np.isnan(cells), cells, cells == range(column.width))
        for cells, column in zip(values.T[:, :, None], columns, strict=True)
    ]
    return np.concatenate(channels, axis=1, dtype=np.float32)


def usable_starts(label: NDArray[np.float64], lookback: int, horizon: int) -> NDArray[np.intp]:
    """Of the windows within these steps that have a value to go by, and one to score."""
    known = np.append(0, np.cumsum(~np.isnan(label)))
    starts = np.arange(len(label) - lookback - horizon + 1)
    middle = known[starts + lookback]
    return starts[(known[starts] < middle) & (middle < known[starts + lookback + horizon])]
