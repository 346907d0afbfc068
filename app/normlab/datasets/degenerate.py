"""Looks at the prepared samples themselves, and so catches a misreading whatever its cause."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column
from normlab.datasets.labels import Labels
from normlab.datasets.names import some_of

VALUES_COMPARED = 2**21
FEWEST_ROWS_TO_JUDGE = 10


def flat_images(chunk: NDArray[Any]) -> NDArray[np.bool]:
    """Which are of one colour all over."""
    if chunk.shape[2:] == (1, 1):
        return np.zeros(len(chunk), np.bool)
    return np.asarray((chunk == chunk[:, :, :1, :1]).all(axis=(1, 2, 3)))


class Inspection:
    """Sees the samples go by in chunks. Columns are compared with the label on evenly spread rows."""

    def __init__(self, labels: Labels, columns: Sequence[Column]) -> None:
        self._labels = labels
        self._columns = columns
        self._step = max(1, len(labels.y) * len(columns) // VALUES_COMPARED)
        self._rows: list[NDArray[Any]] = []
        self._seen = self._flat = 0
        self._first: NDArray[Any] | None = None
        self._varies: NDArray[np.bool] = np.array(False)

    def add(self, chunk: NDArray[Any]) -> None:
        if self._first is None:
            self._first = chunk[0].copy()
        same = chunk == self._first
        if self._columns:
            same |= np.isnan(chunk) & np.isnan(self._first)
            self._rows.append(chunk[-self._seen % self._step :: self._step].copy())
        else:
            self._flat += int(flat_images(chunk).sum())
        self._varies = self._varies | ~same.all(axis=0)
        self._seen += len(chunk)

    def warnings(self) -> list[str]:
        return self._table_warnings() if self._columns else self._image_warnings()

    def _image_warnings(self) -> list[str]:
        warnings = []
        if self._flat:
            warnings.append(
                f"{self._flat:,} of {self._seen:,} images are constant: one colour all over. "
                "Check that the preview shows what the files do."
            )
        if not self._varies.any():
            warnings.append("All the images are the same, so there is nothing to learn from them.")
        return warnings

    def _table_warnings(self) -> list[str]:
        names = np.array([column.name for column in self._columns], object)
        x, y = np.concatenate(self._rows), self._labels.y[:: self._step]
        warnings = []
        if constant := names[~self._varies].tolist():
            warnings.append(f"These columns are constant, so they tell a model nothing: {some_of(constant)}.")
        copies_label = _names_the_classes if self._labels.classes else _follows_the_target
        if len(y) >= FEWEST_ROWS_TO_JUDGE:
            warnings += [
                f"{name!r} copies the label, so scores will be perfect and mean nothing. Add it to `ignore`."
                for name, values in zip(names, x.T, strict=True)
                if copies_label(values, y)
            ]
        return warnings


def _names_the_classes(values: NDArray[Any], y: NDArray[Any]) -> bool:
    """Whether each class has a value of its own in every row."""
    distinct, codes = np.unique(values, return_inverse=True)
    return 1 < len(distinct) == len(np.unique(y)) == len(np.unique(codes * (y.max() + 1) + y))


def _follows_the_target(values: NDArray[Any], y: NDArray[Any]) -> bool:
    """Whether it is the target, perhaps in another unit."""
    present = ~np.isnan(values)
    if present.mean() < 0.5 or np.ptp(values[present]) == 0 or np.ptp(y[present]) == 0:
        return False
    return bool(abs(np.corrcoef(values[present], y[present])[0, 1]) > 0.99999)
