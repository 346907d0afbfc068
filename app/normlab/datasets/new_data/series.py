"""Recent rows for a model that forecasts: the last window of each series, and earlier ones to score.

A chunk with `y` has windows to score. One without has a series' last window, and its `carried` and `notes`
have an entry for each step that is forecast.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Scratch
from normlab.datasets.format import Manifest, Timing, read_stretches
from normlab.datasets.names import some_of
from normlab.datasets.new_data.encoded import Chunk, Encoded, Note, Report
from normlab.datasets.new_data.rows import FAR_BEYOND, Range
from normlab.datasets.new_data.tables import adapted, stored_reading
from normlab.datasets.options import ReadingOptions
from normlab.datasets.series.reader import without_empty_rows
from normlab.datasets.series.timeline import Timeline, usable_starts
from normlab.datasets.series.times import has_zone, later, show_step, show_time
from normlab.datasets.tables.columns import find_date_orders
from normlab.datasets.tables.formats import from_values
from normlab.datasets.tables.reader import named, naming
from normlab.datasets.tables.selection import match_columns, with_missing_emptied
from normlab.datasets.tables.table import RawTable, Table
from normlab.datasets.writer import rows_in_a_chunk
from normlab.errors import Invalid
from normlab.text import counted

STEP = "step"


def as_table(manifest: Manifest, x: NDArray[Any]) -> dict[str, RawTable]:
    """An array has a row for each step, or else a column."""
    width, x = len(manifest.columns), np.atleast_2d(x)
    x = x if x.shape[-1] == width else x.T
    if x.shape[1:] != (width,):
        names = some_of([column.name for column in manifest.columns], 30)
        raise Invalid.at("file", f"The model takes a row for each step, with the columns {names}.")
    return {"": from_values([column.name for column in manifest.columns], x)}


def from_tables(
    manifest: Manifest,
    tables: dict[str, RawTable],
    options: ReadingOptions,
    scratch: Scratch,
    stack: ExitStack,
) -> Encoded:
    assert manifest.timing
    timing, report, reading = manifest.timing, Report(), stored_reading(manifest, options)
    table, inputs = Table(scratch), [column.name for column in manifest.columns]
    for file, raw in tables.items():
        with naming(file):
            optional = [*timing.parts.values(), *timing.groups]
            used = match_columns(raw, reading, inputs, None, optional)
            if table.rows:
                match_columns(raw, reading, optional, None)
            timing = _within(timing, set(used), report)
            table.extend(with_missing_emptied(raw.batches(used, file), used, reading))
        report.warnings += named(file, [each for each in raw.warnings if "has no header" not in each])
    if not (table := without_empty_rows(table, timing)).rows:
        raise Invalid.at("file", "The table has no rows to forecast from.")

    dated = [name for part, name in timing.parts.items() if part == "date"]
    known = dict.fromkeys(dated, options.date_order) if options.date_order else reading.date_orders
    manifest, reading = adapted(manifest, reading, table, options, None)
    reading = reading.model_copy(update={"date_orders": find_date_orders(table, dated, known)})
    timing = timing.model_copy(update={"is_utc": has_zone(next(table.batches()), timing.parts)})
    timeline = stack.enter_context(closing(Timeline(table, manifest.columns, timing, reading)))
    windows = _Windows(manifest, timeline, report)
    return Encoded(len(timeline.series) * manifest.horizon, windows.carried, True, windows.chunks(), report)


def _within(timing: Timing, columns: set[str], report: Report) -> Timing:
    """Rows without times are consecutive steps, and rows without a group are one series."""
    if not columns.issuperset(timing.parts.values()):
        report.warnings.append(
            f"The data lacks {some_of(list(timing.parts.values()))}, so each row was taken for one step "
            "after the row above it."
        )
        timing = Timing(parts={}, groups=timing.groups, unit="numbers")
    return timing.model_copy(update={"groups": [name for name in timing.groups if name in columns]})


class _Windows:
    def __init__(self, manifest: Manifest, timeline: Timeline, report: Report) -> None:
        self._manifest, self._timeline, self._report = manifest, timeline, report
        self._lookback, self._horizon, timing = manifest.shape[1], manifest.horizon, timeline.timing
        names = [*timing.groups, *[timing.name] * bool(timing.parts)]
        self.carried = [*names, f"{STEP} ahead" if STEP in names else STEP]

    def chunks(self) -> Iterator[Chunk]:
        for series, key in enumerate(self._timeline.series):
            latest, note = yield from self._scored(series)
            if note and note.refuses and len(self._timeline.series) == 1:
                raise Invalid.at("file", f"No forecast can be made: {note.text}.")
            if note:
                self._report.notes.setdefault(note.text, []).append(", ".join(key))
            x = np.full((1, *self._manifest.shape), np.nan, np.float32)
            x[0, :, self._lookback - len(latest) :] = latest[:, :-1].T
            yield Chunk(x, self._rows_ahead(key, latest), None, [note] * self._horizon)

    def _scored(self, series: int) -> Generator[Chunk, None, tuple[NDArray[np.float64], Note | None]]:
        """Only windows after the dataset's val. Returns the steps up to the last label, and their fault."""
        lookback, span, timing = self._lookback, self._lookback + self._horizon, self._timeline.timing
        recent = latest = np.empty((0, self._manifest.shape[0] + 1))
        rows = neighbours = 0
        for steps in self._timeline.steps(series, longest_gap=span):
            is_row = ~np.isnan(steps.times)
            rows, neighbours = rows + is_row.sum(), neighbours + (is_row[1:] & is_row[:-1]).sum()
            recent = np.concatenate([recent[1 - span :], np.column_stack([steps.values, steps.times])])
            for last in np.flatnonzero(~np.isnan(steps.values[:, 0]))[-1:] - len(steps.times) + len(recent):
                latest = recent[: last + 1][-lookback:]
            starts = usable_starts(recent[:, 0], lookback, self._horizon)
            if timing.parts:
                starts = starts[
                    np.fmax.accumulate(recent[:, -1])[starts + lookback - 1] >= timing.learned_until
                ]
            values, size = recent[:, :-1].astype(np.float32), rows_in_a_chunk([span, recent.shape[1]])
            for at in range(0, len(starts), size):
                windows = read_stretches(values, starts[at : at + size], span)
                yield Chunk(windows[:, :lookback].transpose(0, 2, 1), {}, windows[:, lookback:, 0])
        if rows > 2 and not neighbours:
            step = show_step(timing)
            return latest, Note(f"the model's step is {step}, and the rows are further apart", refuses=True)
        return latest, self._judge(latest)

    def _judge(self, latest: NDArray[np.float64]) -> Note | None:
        label, target = latest[:, 0], self._manifest.target
        assert target
        if len(latest) < self._lookback:
            wanted = f"{counted(self._lookback, 'step')} up to the last {self._manifest.label!r}"
            return Note(f"the model needs {wanted}, and got {len(latest):,}", refuses=True)
        known = Range(target.min, target.max, target.mean, target.std)
        if np.median(known.beyond(label[~np.isnan(label)])) > FAR_BEYOND:
            return Note(
                f"the recent values are far beyond the dataset's, of {target.mean:.4g}", refuses=False
            )
        if np.isnan(label).mean() > 0.5:
            return Note(f"most of the last {self._lookback:,} steps have no value", refuses=False)
        return None

    def _rows_ahead(self, key: tuple[str, ...], latest: NDArray[np.float64]) -> dict[str, list[str]]:
        timing, steps = self._timeline.timing, range(1, self._horizon + 1)
        columns = [[cell] * self._horizon for cell in key]
        if timing.parts:
            times = (show_time(timing, later(timing, float(latest[-1, -1]), step)) for step in steps)
            columns.append(list(times) if len(latest) else [""] * self._horizon)
        return dict(zip(self.carried, [*columns, list(map(str, steps))], strict=True))
