"""Looks at the prepared samples themselves, and so catches a misreading whatever its cause."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column, Kind
from normlab.datasets.names import some_of


def flat_images(chunk: NDArray[Any]) -> NDArray[np.bool]:
    """Which are of one colour all over."""
    if chunk.shape[2:] == (1, 1):
        return np.zeros(len(chunk), np.bool)
    return np.asarray((chunk == chunk[:, :, :1, :1]).all(axis=(1, 2, 3)))


class Inspection:
    """Sees the samples go by in chunks."""

    def __init__(self, kind: Kind, columns: Sequence[Column]) -> None:
        self._kind, self._columns = kind, columns
        self.has_padding = False
        self._seen = self._flat = 0
        self._first: NDArray[Any] | None = None
        self._varies: NDArray[np.bool] = np.array(False)

    def add(self, chunk: NDArray[Any]) -> None:
        if self._first is None:
            self._first = chunk[0].copy()
        same = chunk == self._first
        if self._kind == "image":
            self._flat += int(flat_images(chunk).sum())
        else:
            same |= np.isnan(chunk) & np.isnan(self._first)
        if self._kind == "signal":
            self.has_padding |= bool(np.isnan(chunk[:, :, -1]).all(axis=1).any())
        self._varies = self._varies | ~same.all(axis=0)
        self._seen += len(chunk)

    def warnings(self) -> list[str]:
        return self._table_warnings() if self._columns else self._sample_warnings()

    def _sample_warnings(self) -> list[str]:
        warnings = []
        if self._flat:
            warnings.append(
                f"{self._flat:,} of {self._seen:,} images are constant: one colour all over. "
                "Check that the preview shows what the files do."
            )
        if not self._varies.any():
            warnings.append(f"All the {self._kind}s are the same, so there is nothing to learn from them.")
        return warnings

    def _table_warnings(self) -> list[str]:
        constant = [
            column.name for column, varies in zip(self._columns, self._varies, strict=True) if not varies
        ]
        return (
            [f"These columns are constant, so they tell a model nothing: {some_of(constant)}."]
            if constant
            else []
        )
