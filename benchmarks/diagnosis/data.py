"""The datasets, each as it comes and with faults planted in its order or its validation split."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer, load_digits

from benchmarks.fashion_mnist import DEBIAN_FOLDER, train_split
from normlab.datasets.format import MANIFEST_FILE, Column, ImageFormat
from normlab.datasets.labels import TRAIN, VAL, Labels
from normlab.datasets.writer import Samples, write_dataset
from normlab.limits import Limits

# Each train split leaves a last batch of 2 at batch size 16 or 32.
SPLIT_SIZES = {"digits": (1218, 550, 29), "fashion": (6402, 1000, 100), "table": (354, 200, 15)}


@dataclass(frozen=True)
class Rows:
    x: NDArray[np.float32]
    y: NDArray[np.int64]
    split: NDArray[np.int8]

    def ordered_by(self, key: NDArray[np.generic]) -> "Rows":
        order = np.argsort(key, kind="stable")
        return Rows(self.x[order], self.y[order], self.split[order])

    def with_val(self, change: Callable[[NDArray[np.float32]], NDArray[np.floating]]) -> "Rows":
        """`change` works in units of the training data: 0 is its least value and 1 its greatest."""
        train, val = self.x[self.split == TRAIN], self.split == VAL
        axis = 0 if self.x.ndim == 2 else None
        least, extent = train.min(axis), np.ptp(train, axis)
        x = self.x.copy()
        x[val] = change((x[val] - least) / extent) * extent + least
        return replace(self, x=x)


def _noise(x: NDArray[np.float32]) -> NDArray[np.floating]:
    return x + np.random.default_rng(0).normal(0, 0.6, x.shape)


VARIANTS: dict[str, Callable[[Rows], Rows]] = {
    "plain": lambda rows: rows,
    "sorted": lambda rows: rows.ordered_by(rows.y),
    # Two sources, one after the other, each with half of the classes.
    "halves": lambda rows: rows.ordered_by(rows.y % 2),
    # Files of 300 rows, each sorted by class.
    "blocks": lambda rows: rows.ordered_by(np.arange(len(rows.y)) // 300 * 100 + rows.y),
    "washed": lambda rows: rows.with_val(lambda x: 0.3 * x + 0.7),
    "bright": lambda rows: rows.with_val(lambda x: x + 0.3),
    "dim": lambda rows: rows.with_val(lambda x: 0.3 * x),
    "scaled": lambda rows: rows.with_val(lambda x: 4 * x),
    "noisy": lambda rows: rows.with_val(_noise),
}


def prepared(name: str, root: Path, fashion_mnist: Path = DEBIAN_FOLDER) -> Path:
    """The folder of a dataset named like "digits-sorted", written on first use."""
    folder = root / name
    if not (folder / MANIFEST_FILE).exists():
        source, variant = name.split("-")
        write_dataset(_samples(VARIANTS[variant](_rows(source, fashion_mnist))), folder, Limits())
    return folder


@cache
def _rows(source: str, fashion_mnist: Path) -> Rows:
    if source == "fashion":
        x, y = train_split(fashion_mnist)
    elif source == "digits":
        x, y = load_digits(return_X_y=True)
        x = x.reshape(-1, 1, 8, 8)
    else:
        x, y = load_breast_cancer(return_X_y=True)
    split = np.repeat(np.arange(3, dtype=np.int8), SPLIT_SIZES[source])
    chosen = np.random.RandomState(0).permutation(len(y))[: len(split)]
    return Rows(x[chosen].astype(np.float32), y[chosen].astype(np.int64), split)


def _samples(rows: Rows) -> Samples:
    labels = Labels([str(label) for label in np.unique(rows.y)], rows.y, rows.split)
    shape = rows.x.shape[1:]
    if len(shape) == 1:
        columns = [Column(name=f"feature {index}", type="number") for index in range(shape[0])]
        return Samples(labels, shape, rows.x.dtype, [rows.x], columns=columns, label="class")
    image = ImageFormat(size=shape[1:], mode=None, resize=None)
    return Samples(labels, shape, rows.x.dtype, [rows.x], image=image)
