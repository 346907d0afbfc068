"""A prepared dataset: a folder with manifest.json, and an x and a y array (.npy) for each split."""

import itertools
import math
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from normlab.spec import DataFacts
from normlab.spec.memory import MAX_RESIDENT_BYTES
from normlab.spec.training import TaskName
from normlab.text import counted

SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
Delimiter = Literal["comma", "semicolon", "tab", "pipe", "space"]
DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
Fit = Literal["stretch", "crop", "pad"]
Kind = Literal["table", "image", "text", "signal", "series"]
SplitBy = Literal["random", "group", "time", "given"]
TimePart = Literal["date", "clock", "year", "month", "day", "hour", "minute", "number"]
Cycle = Literal["hour", "weekday", "season"]
CYCLE_FEATURES: dict[Cycle, tuple[str, ...]] = {
    "hour": ("hour's sine", "hour's cosine"),
    "weekday": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    "season": ("season's sine", "season's cosine"),
}
MANIFEST_FILE = "manifest.json"
GROUPS_FILE = "groups.npy"
SERIES_FILE = "series.npy"


def rounded_outward(low: float, high: float) -> tuple[float, float]:
    """To the second digit of their distance."""
    step = 10.0 ** (math.floor(math.log10(high - low or abs(high) or 1)) - 1)
    return float(f"{math.floor(low / step) * step:.12g}"), float(f"{math.ceil(high / step) * step:.12g}")


class Description(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Column(Description):
    name: str
    type: Literal["number", "category"]
    categories: list[str] | None = None
    """The values seen in the train split. A cell is its index here, or NaN if missing or unseen."""
    has_other: bool = False
    """Whether the last category stands for all the rare ones, and for those that are new."""
    flags_missing: bool = False
    """For numbers: whether the network is also told that one is missing, as a feature of its own."""
    missing: int = 0
    """How many rows have no value."""
    unit: str = ""
    """What was written beside each number, such as $ or kg."""
    time: Literal["date", "clock"] | None = None
    """For numbers made of times: a date is the days since `origin`, and a time of day is in hours."""
    origin: date | None = None
    """For dates: the start of the earliest year, from which float32 can still count minutes."""
    cycles: list[Cycle] = []
    """For dates: what the network is also told of each, as features of their own."""

    @property
    def width(self) -> int:
        """The features that this column becomes after one-hot encoding."""
        return len(self.feature_names) if self.categories is None else len(self.categories)

    @property
    def feature_names(self) -> list[str]:
        if self.categories is None:
            cyclic = [f"{self.name}: {each}" for cycle in self.cycles for each in CYCLE_FEATURES[cycle]]
            return [self.name, *[f"{self.name} is missing"] * self.flags_missing, *cyclic]
        return [f"{self.name}={each}" for each in self.categories]

    @property
    def meaning(self) -> str:
        """What the model's number stands for, in a few words."""
        if self.categories is not None:
            return "1 category" if self.width == 1 else f"{self.width:,} categories"
        if self.time:
            cycles = f", and its {' and '.join(self.cycles)}" if self.cycles else ""
            return f"days since {self.origin}{cycles}" if self.time == "date" else "time, in hours"
        return f"number, in {self.unit}" if self.unit else "number"


class ImageFormat(Description):
    size: tuple[int, int]
    """Height and width."""
    mode: Literal["L", "RGB", "F"] | None
    """Pillow's mode, where F is grey beyond 8 bits; null for arrays that are neither grey nor RGB bytes."""
    resize: Literal["bilinear"] | None
    """The filter that brings an image file to `size`; null where the data came as arrays."""
    fit: Fit = "stretch"
    """What happens to an image file of another shape."""
    depth: Literal[8, 16, 32] = 8
    """Of image files: pixels run to 255, to 65,535, or are whatever numbers the files hold."""
    background: int | None = None
    """The grey, from 0 to 255, behind transparent pixels. If null, transparency is disregarded."""
    network_size: int | None = None
    """The side of the square to which a network that is not pretrained shrinks them. If null, it does not."""
    square_fit: Fit = "stretch"
    """How a network that resizes them makes a square of them."""


class Reading(Description):
    """How the upload was written, beyond what its columns say. New data is read the same way."""

    names: list[str] = []
    """Every column of the file in order, the label and the ignored ones included."""
    has_header: bool = False
    ignored: list[str] = []
    """Of a table of signals: the columns that are neither the label nor a value."""
    verbatim: list[str] = []
    """The columns in which NA and the like are values."""
    dash_is_zero: list[str] = []
    """The columns in an accounting format."""
    label_unit: str = ""
    missing: list[str] = []
    missing_codes: dict[str, list[float]] = {}
    """For each column that has them, the numbers that stand for no value."""
    decimal: DecimalMark = "point"
    date_orders: dict[str, DateOrder] = {}
    """For each column with dates such as 01/02/2024."""
    delimiter: Delimiter | None = None
    sheet: str | None = None
    channels: Literal["first", "last"] | None = None


class Timing(Description):
    """How the rows of series follow each other."""

    parts: dict[TimePart, str]
    """The columns that give the time together. Without any, the rows are numbered from 1."""
    groups: list[str]
    """The columns that tell one series from another."""
    series: int = 1
    unit: Literal["seconds", "weekdays", "months", "numbers"]
    step: float = 1
    """How many of `unit` lie between two rows."""
    is_utc: bool = False
    """Whether the times named their zone."""
    learned_until: float = 0
    """The latest time of train and val, as a number or in seconds since 1970."""

    @property
    def name(self) -> str:
        """For a column of its times."""
        return next(iter(self.parts.values())) if len(self.parts) == 1 else "time"


class Scaling(Description):
    """Fitted on train, for each channel or column: a number becomes (x - mean) / std.

    `mean` is also what a missing number is imputed with. `std` is never 0, and a column of
    categories has mean 0 and std 1.
    """

    mean: list[float]
    std: list[float]
    low: list[float] = []
    high: list[float] = []
    """For a table: round numbers between which each column's values lie, in all three splits."""
    quantiles: list[list[float]] = []
    """For each column of a table, at even steps from 0 to 1. A run fits them if its input norm needs them."""


class Target(Description):
    """The quantity that a regression predicts, as the train split has it, in the data's units."""

    mean: float
    std: float
    """Never 0."""
    min: float
    max: float


class SplitSizes(Description):
    train: int
    val: int
    test: int


class Contents(Description):
    """What was understood of an upload."""

    kind: Kind
    shape: tuple[int, ...]
    """One sample: the number of kept columns; channels, height and width; channels and the greatest length
    of a signal; channels and lookback of a series; or 1, for a character of text."""
    task: TaskName = "classification"
    classes: list[str]
    """Of text, its characters. Empty for regression and forecasts."""
    class_counts: dict[str, int]
    """Over all splits."""
    target: Target | None = None
    """Null for classification."""
    splits: SplitSizes
    """Their samples, which for text are characters, and for series windows."""
    split_by: SplitBy = "random"
    """How the splits were made. `given` means that the upload had all three."""
    groups: int | None = None
    """How many groups train and val have together, where samples must stay together."""
    label: str | None
    """The column that the labels came from."""
    columns: list[Column]
    """The kept columns of a table, in the order that a model takes them."""
    image: ImageFormat | None
    has_padding: bool = False
    """Of signals: whether some are shorter than the longest."""
    horizon: int = 0
    """Of series: how many steps are forecast."""
    season: int | None = None
    """Of series: the steps in a day, a week or a year, as the spacing of their times suggests."""
    timing: Timing | None = None
    content_hash: str
    """SHA-256 of the samples, their labels and splits, and the names of classes and categories."""
    decisions: list[str] = []
    """What normlab decided about the data, each with the option that decides otherwise."""
    warnings: list[str]

    @property
    def export_suffix(self) -> str:
        """Of the file in which a split is downloaded."""
        return {"table": "csv", "series": "csv", "text": "txt"}.get(self.kind, "npz")

    @property
    def samples(self) -> str:
        """What `splits` counts."""
        channels, last = counted(self.shape[0], "channel"), f"{self.shape[-1]:,}"
        return {
            "table": f"rows of {self.shape[0]} columns",
            "image": f"images of {'×'.join(map(str, self.shape))}",
            "text": f"characters of {len(self.classes):,} kinds",
            "signal": f"signals of {channels} and {'up to ' * self.has_padding}{last} steps",
            "series": f"windows of {channels} and {last} steps, with the next {self.horizon:,} to forecast",
        }[self.kind]


class Manifest(Contents):
    format_version: Literal[1, 2, 3] = 3
    """1 has no `reading`, and knows only classification. 2 has no decisions, groups or ranges."""
    scaling: Scaling
    reading: Reading = Reading()

    def for_sharing(self) -> "Manifest":
        """Checkpoints get shared. Messages quote files and cells, and an extreme target is one row's."""
        update: dict[str, object] = {"warnings": [], "decisions": []}
        if self.target:
            low, high = rounded_outward(self.target.min, self.target.max)
            update["target"] = self.target.model_copy(update={"min": low, "max": high})
        return self.model_copy(update=update)

    def facts(self) -> DataFacts:
        features = (sum(column.width for column in self.columns),) if self.kind == "table" else self.shape
        if self.image and (side := self.image.network_size):
            features = (self.shape[0], side, side)
        starts = itertools.accumulate((column.width for column in self.columns), initial=0)
        return DataFacts(
            kind=self.kind,
            has_padding=self.has_padding,
            horizon=self.horizon,
            season=self.season,
            shape=self.shape,
            features=features,
            classes=len(self.classes),
            train_rows=self.splits.train,
            held_out_rows=self.splits.val + self.splits.test,
            val_rows=self.splits.val,
            split_by=self.split_by,
            groups=self.groups,
            task=self.task,
            class_names=tuple(self.classes),
            class_counts=tuple(self.class_counts[name] for name in self.classes),
            target_mean=self.target.mean if self.target else 0.0,
            target_std=self.target.std if self.target else 1.0,
            target_min=self.target.min if self.target else 0.0,
            number_features=tuple(
                start
                for column, start in zip(self.columns, starts, strict=False)
                if column.categories is None
            ),
            feature_names=tuple(name for column in self.columns for name in column.feature_names),
        )


@dataclass(frozen=True)
class Split:
    x: NDArray[Any]
    """Read-only. Images are N×C×H×W, uint8 or float32. A table is float32, N×columns. Signals are float32,
    N×C×L, with NaN past their ends."""
    y: NDArray[Any]
    """Each row's class as int64 or, for regression, its target as float32 in the data's units."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of all its samples together."""
        return self.x.shape

    def take(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        """A writable copy of these samples."""
        return read_stretches(self.x, rows, 1)[:, 0]

    def targets(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        return self.y.take(rows)


@dataclass(frozen=True)
class Tokens(Split):
    """A stretch of text. `x` and `y` are one array, of indices into `classes`."""

    def stretches(self, starts: NDArray[np.integer], length: int) -> NDArray[np.int64]:
        return read_stretches(self.x, starts, length).astype(np.int64)


@dataclass(frozen=True)
class Windows(Split):
    """Of series. `x` is steps×channels with the label first, and `y` the step at which each window starts."""

    lookback: int
    horizon: int
    places: NDArray[np.float64]
    """For each step: its series, as an index into `names`, and its time, which is NaN if it was skipped."""
    names: NDArray[np.str_]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.y), self.x.shape[1], self.lookback

    def take(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        return read_stretches(self.x, self._starts(rows), self.lookback).transpose(0, 2, 1).copy()

    def targets(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        return read_stretches(self.x, self._starts(rows) + self.lookback, self.horizon)[:, :, 0].copy()

    def _starts(self, rows: NDArray[np.integer]) -> NDArray[np.int64]:
        return read_stretches(self.y, rows, 1)[:, 0]


def read_stretches(x: NDArray[Any], starts: NDArray[np.integer], length: int) -> NDArray[Any]:
    """`x[start : start + length]` for each start. A large file is read, since mapped pages stay resident."""
    if not isinstance(x, np.memmap) or x.nbytes <= MAX_RESIDENT_BYTES:
        places: NDArray[np.intp] = np.add.outer(starts, np.arange(length))
        return np.asarray(x).take(places, axis=0)
    batch = np.empty((len(starts), length, *x.shape[1:]), x.dtype)
    offsets = x.offset + starts.astype(np.int64) * x.strides[0]
    with Path(str(x.filename)).open("rb", buffering=0) as file:
        for stretch, offset in zip(batch, offsets.tolist(), strict=True):
            file.seek(offset)
            if file.readinto(stretch) != stretch.nbytes:
                raise IndexError(f"{x.filename} has no sample at byte {offset}")
    return batch


@dataclass(frozen=True)
class PreparedDataset:
    manifest: Manifest
    train: Split
    val: Split
    test: Split
    groups: NDArray[np.int64] | None = None
    """For the samples of train and then val, if some must stay together: equal numbers say which."""


def array_path(folder: Path, split: SplitName, array: Literal["x", "y", "places"]) -> Path:
    return folder / f"{split}_{array}.npy"


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())


def open_dataset(folder: Path) -> PreparedDataset:
    manifest = read_manifest(folder)
    train, val, test = (_open_split(folder, name, manifest) for name in SPLITS)
    groups = np.load(folder / GROUPS_FILE) if (folder / GROUPS_FILE).exists() else None
    return PreparedDataset(manifest, train, val, test, groups)


def _open_split(folder: Path, name: SplitName, manifest: Manifest) -> Split:
    x, labels = np.load(array_path(folder, name, "x"), mmap_mode="r"), array_path(folder, name, "y")
    if manifest.kind == "text":
        return Tokens(x, x)
    if manifest.kind == "series":
        starts, places = (
            np.load(path, mmap_mode="r") for path in (labels, array_path(folder, name, "places"))
        )
        return Windows(x, starts, manifest.shape[1], manifest.horizon, places, np.load(folder / SERIES_FILE))
    return Split(x, np.load(labels))
