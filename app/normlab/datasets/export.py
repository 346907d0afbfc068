"""One split as a file, so that another tool can be tried on the same samples."""

import csv
import io
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Manifest, Split
from normlab.datasets.preview import cells_of
from normlab.datasets.writer import rows_in_a_chunk, write_npy_header
from normlab.frames import csv_cell


def as_csv(manifest: Manifest, split: Split) -> Iterator[bytes]:
    """The inputs as a model gets them, in the data's own units and words, and the label last."""
    yield _lines([[*(column.name for column in manifest.columns), manifest.label or "y"]])
    for x, y in _chunks(split):
        labels = [manifest.classes[each] if manifest.classes else float(str(each)) for each in y]
        yield _lines(
            [[*cells_of(row, manifest.columns), label] for row, label in zip(x, labels, strict=True)]
        )


def as_npz(manifest: Manifest, split: Split) -> Iterator[bytes]:
    """`x`, and `y` with the classes' names or the targets."""
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        with archive.open("y.npy", "w", force_zip64=True) as entry:
            np.save(entry, np.array(manifest.classes)[split.y] if manifest.classes else split.y)
        with archive.open("x.npy", "w", force_zip64=True) as entry:
            write_npy_header(entry, split.x.shape, split.x.dtype)
            for x, _ in _chunks(split):
                entry.write(x.tobytes())
                yield sink.drain()
    yield sink.drain()


def _chunks(split: Split) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    size = rows_in_a_chunk([8, *split.x.shape[1:]])
    for start in range(0, len(split), size):
        rows = np.arange(start, min(start + size, len(split)))
        yield split.take(rows), split.y[rows]


def _lines(rows: list[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(csv_cell, row) for row in rows)
    return text.getvalue().encode()


class _Sink(io.RawIOBase):
    """It cannot seek, so a zip is written to it from front to back."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(self._parts[-1])

    def drain(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)
