"""Writes series into a prepared folder: each split's steps, and where its windows start."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import check_unpacked_size
from normlab.datasets.format import SERIES_FILE, SPLITS, Manifest, SplitSizes, Target, Timing, array_path
from normlab.datasets.integrity import content_hash
from normlab.datasets.labels import TEST, TRAIN
from normlab.datasets.names import some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.series.reader import Series
from normlab.datasets.series.timeline import Timeline, usable_starts
from normlab.datasets.series.times import season_of, show_step
from normlab.datasets.splits import HELD_OUT_SHARE
from normlab.datasets.writer import Moments, describe, write_npy_header
from normlab.errors import Invalid
from normlab.limits import Limits
from normlab.text import counted

DEFAULT_SHARES = (1 - 2 * HELD_OUT_SHARE, HELD_OUT_SHARE, HELD_OUT_SHARE)
LONGEST_DEFAULT_SEASON = 400


def write_series(series: Series, options: DatasetOptions, folder: Path, limits: Limits) -> Manifest:
    assert options.horizon
    folder.mkdir(parents=True, exist_ok=True)
    with closing(Timeline(series.table, series.columns, series.timing, series.reading)) as timeline:
        timeline.find_spacing()
        is_cut = timeline.hold_out(options.proportions or DEFAULT_SHARES, options.horizon)
        season = options.season or season_of(timeline.timing)
        length = series.table.rows // len(timeline.series)
        lookback = options.lookback or _default_lookback(options.horizon, season, length)
        channels = [name for column in series.columns for name in column.feature_names]
        with ExitStack() as stack:
            writer = _Writer(folder, stack, len(channels), lookback, options.horizon, limits)
            for index in range(len(timeline.series)):
                writer.add_series(timeline, index)
    names = [", ".join(key) for key in timeline.series]
    np.save(folder / SERIES_FILE, np.array(names))
    writer.check(channels)

    timing, scaling = timeline.timing, writer.moments.scaling([])
    columns = [
        column.model_copy(update={"missing": missing})
        for column, missing in zip(series.columns, timeline.missing.tolist(), strict=True)
    ]
    decisions = [_on_timing(timing, season), *series.decisions]
    if is_cut:
        decisions.append("The latest times are held out. `shares`, such as 60/20/20, says how many.")
    if not options.lookback:
        decisions.append(f"Each forecast goes by the {lookback:,} steps before it. `lookback` changes that.")
    warnings = list(series.warnings)
    if writer.skipped:
        warnings.append(f"The rows skip at least {counted(writer.skipped, 'step')}, which count as missing.")
    if writer.unused:
        warnings.append(
            f"These series are too short for a window of {lookback + options.horizon:,} steps: "
            f"{some_of([names[index] for index in writer.unused])}."
        )
    manifest = Manifest(
        kind="series",
        shape=(len(channels), lookback),
        task="forecast",
        classes=[],
        class_counts={},
        target=Target(mean=scaling.mean[0], std=scaling.std[0], min=writer.low, max=writer.high),
        splits=SplitSizes(
            **{name: part.starts.rows for name, part in zip(SPLITS, writer.parts, strict=True)}
        ),
        split_by="time" if is_cut else "given",
        label=columns[0].name,
        columns=columns,
        image=None,
        horizon=options.horizon,
        season=season,
        timing=timing.model_copy(update={"series": len(names), "learned_until": writer.learned_until}),
        scaling=scaling,
        reading=series.reading,
        content_hash=content_hash(folder, [], columns),
        decisions=decisions,
        warnings=warnings,
    )
    return describe(folder, manifest)


def _default_lookback(horizon: int, season: int | None, length: int) -> int:
    """Three horizons or two seasons, if that leaves most of the series for windows."""
    seasons = 2 * season if season and season <= LONGEST_DEFAULT_SEASON else 0
    return max(1, min(max(3 * horizon, seasons, 8), length // 4))


def _on_timing(timing: Timing, season: int | None) -> str:
    if not timing.parts:
        return "No column gives the time, so each row is one step after the row above it. `time` names one."
    seasonal = f", and a season is {season:,} steps" if season else ""
    return (
        f"The rows are sorted by {some_of(list(timing.parts.values()))}. A step is {show_step(timing)}"
        f"{seasonal}. `time` names another column, and `season` gives the steps after which values repeat."
    )


class _GrowingArray:
    """An .npy file. NumPy pads the header, so that it can be written again with any number of rows."""

    def __init__(self, file: IO[bytes], row: tuple[int, ...], dtype: type[np.generic]) -> None:
        self._file, self._row, self._dtype, self.rows = file, row, np.dtype(dtype), 0
        self.write_header()

    def write_header(self) -> None:
        self._file.seek(0)
        write_npy_header(self._file, (self.rows, *self._row), self._dtype)

    def append(self, values: NDArray[Any]) -> None:
        self._file.write(values.astype(self._dtype).tobytes())
        self.rows += len(values)


class _Part:
    """The files of one split."""

    def __init__(self, folder: Path, split: int, stack: ExitStack, channels: int) -> None:
        def growing(name: Any, row: tuple[int, ...], dtype: type[np.generic]) -> _GrowingArray:
            file = stack.enter_context(array_path(folder, SPLITS[split], name).open("wb"))
            stack.callback((array := _GrowingArray(file, row, dtype)).write_header)
            return array

        self.values = growing("x", (channels,), np.float32)
        self.starts = growing("y", (), np.int64)
        self.places = growing("places", (2,), np.float64)
        self.own_steps = 0


class _Writer:
    def __init__(
        self, folder: Path, stack: ExitStack, channels: int, lookback: int, horizon: int, limits: Limits
    ) -> None:
        self._channels, self._lookback, self._horizon, self._limits = channels, lookback, horizon, limits
        self.parts = [_Part(folder, split, stack, channels) for split in range(len(SPLITS))]
        self.moments = Moments(channels)
        self.low, self.high, self.learned_until = np.inf, -np.inf, -np.inf
        self.skipped, self.unused = 0, list[int]()

    def add_series(self, timeline: Timeline, index: int) -> None:
        """A split starts with the last steps before it, which its first windows look back on."""
        span, windows = self._lookback + self._horizon, sum(part.starts.rows for part in self.parts)
        recent, current = np.empty((0, self._channels + 1)), None
        for steps in timeline.steps(index, longest_gap=span):
            self.skipped += int(np.isnan(steps.times).sum())
            for split in np.unique(steps.splits).tolist():
                part, own = self.parts[split], np.column_stack([steps.values, steps.times])
                own = own[steps.splits == split]
                if split != current:
                    recent, current = recent[-self._lookback :], split
                    self._append(part, recent, index)
                recent = np.concatenate([recent[1 - span :], own])
                self._append(part, own, index)
                starts = usable_starts(recent[:, 0], self._lookback, self._horizon)
                part.starts.append(starts + part.values.rows - len(recent))
                part.own_steps += len(own)
                self._learn(split, own)
        if windows == sum(part.starts.rows for part in self.parts):
            self.unused.append(index)

    def _append(self, part: _Part, steps: NDArray[np.float64], series: int) -> None:
        part.values.append(steps[:, :-1])
        part.places.append(np.column_stack([np.full(len(steps), series), steps[:, -1]]))
        check_unpacked_size(
            sum(each.values.rows for each in self.parts) * (4 * self._channels + 24), self._limits
        )

    def _learn(self, split: int, steps: NDArray[np.float64]) -> None:
        if split == TRAIN:
            self.moments.add(steps[:, :-1])
            self.low = np.fmin.reduce(steps[:, 0], initial=self.low)
            self.high = np.fmax.reduce(steps[:, 0], initial=self.high)
        if split != TEST:
            self.learned_until = np.fmax.reduce(steps[:, -1], initial=self.learned_until)

    def check(self, channels: list[str]) -> None:
        for name, part in zip(SPLITS, self.parts, strict=True):
            if not part.starts.rows:
                before = f"a `lookback` of {self._lookback:,} and " if name == "train" else ""
                raise Invalid.at(
                    "horizon",
                    f"The {name} split has {counted(part.own_steps, 'step')}, and no window with values for "
                    f"{before}a `horizon` of {self._horizon:,}. Give less, more rows, or other `shares`.",
                )
        if empty := [name for name, count in zip(channels, self.moments.count, strict=True) if not count]:
            raise Invalid.at(
                "ignore", f"The train split has no values in {some_of(empty)}. Add it to `ignore`."
            )
        if self.low == self.high:
            raise Invalid.at("label", f"{channels[0]!r} is {self.low:g} throughout the train split.")
