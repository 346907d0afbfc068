"""A prepared dataset: a folder with manifest.json, and an x and a y array (.npy) for each split."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from normlab.spec import DataFacts

SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
TaskName = Literal["classification", "regression"]
MANIFEST_FILE = "manifest.json"

# Mapped pages count as resident memory once touched, so past this size a batch is read instead.
MAX_RESIDENT_BYTES = 64 * 2**20


class Description(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Column(Description):
    name: str
    type: Literal["number", "category"]
    categories: list[str] | None = None
    """The values seen in the train split. A cell is its index here, or NaN if missing or unseen."""
    missing: int = 0
    """How many rows have no value."""

    @property
    def width(self) -> int:
        """The features that this column becomes after one-hot encoding."""
        return 1 if self.categories is None else len(self.categories)


class ImageFormat(Description):
    size: tuple[int, int]
    """Height and width."""
    mode: Literal["L", "RGB"] | None
    """Pillow's mode; null for arrays that are neither grey nor RGB bytes."""
    resize: Literal["bilinear"] | None
    """The filter that stretches an image file to `size`; null where the data came as arrays."""


class Scaling(Description):
    """Fitted on train, for each channel or column: a number becomes (x - mean) / std.

    `mean` is also what a missing number is imputed with. `std` is never 0, and a column of
    categories has mean 0 and std 1.
    """

    mean: list[float]
    std: list[float]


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

    kind: Literal["table", "image"]
    shape: tuple[int, ...]
    """One sample: channels, height and width, or the number of kept columns."""
    task: TaskName = "classification"
    classes: list[str]
    """Empty for regression."""
    class_counts: dict[str, int]
    """Over all splits."""
    target: Target | None = None
    """Null for classification."""
    splits: SplitSizes
    label: str | None
    """The column that the labels came from."""
    columns: list[Column]
    """The kept columns of a table, in the order that a model takes them."""
    image: ImageFormat | None
    content_hash: str
    """SHA-256 of the samples, their labels and splits, and the names of classes and categories."""
    warnings: list[str]


class Manifest(Contents):
    format_version: Literal[1, 2] = 2
    """1 is that of release 0.1.0, which knew only classification."""
    scaling: Scaling

    def facts(self) -> DataFacts:
        features = (sum(column.width for column in self.columns),) if self.kind == "table" else self.shape
        return DataFacts(
            shape=self.shape,
            features=features,
            classes=len(self.classes),
            train_rows=self.splits.train,
            task=self.task,
            class_names=tuple(self.classes),
            class_counts=tuple(self.class_counts[name] for name in self.classes),
        )


@dataclass(frozen=True)
class Split:
    x: np.memmap[Any, np.dtype[Any]]
    """Read-only. Images are N×C×H×W, uint8 or float32; a table is float32, N×columns."""
    y: NDArray[Any]
    """Each row's class as int64 or, for regression, its target as float32 in the data's units."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        """A writable copy of `x[rows]` that, for a large split, leaves nothing else resident."""
        if self.x.nbytes <= MAX_RESIDENT_BYTES:
            return np.asarray(self.x).take(rows, axis=0)
        batch = np.empty((len(rows), *self.x.shape[1:]), self.x.dtype)
        offsets = self.x.offset + rows.astype(np.int64) * self.x.strides[0]
        with Path(str(self.x.filename)).open("rb", buffering=0) as file:
            for sample, offset in zip(batch, offsets.tolist(), strict=True):
                if os.preadv(file.fileno(), [sample], offset) != sample.nbytes:
                    raise IndexError(f"{self.x.filename} has no sample at byte {offset}")
        return batch


@dataclass(frozen=True)
class PreparedDataset:
    manifest: Manifest
    train: Split
    val: Split
    test: Split


def array_path(folder: Path, split: SplitName, array: Literal["x", "y"]) -> Path:
    return folder / f"{split}_{array}.npy"


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())


def open_dataset(folder: Path) -> PreparedDataset:
    splits = (
        Split(np.load(array_path(folder, name, "x"), mmap_mode="r"), np.load(array_path(folder, name, "y")))
        for name in SPLITS
    )
    return PreparedDataset(read_manifest(folder), *splits)
