"""One split as a file, so that another tool can be tried on the same samples."""

import csv
import io
import math
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Manifest, Split, Tokens, Windows, read_stretches
from normlab.datasets.preview import as_text, cells_of
from normlab.datasets.series.times import show_time
from normlab.datasets.writer import rows_in_a_chunk, write_npy_header
from normlab.frames import csv_cell


def exported(manifest: Manifest, split: Split) -> Iterator[bytes]:
    """In the format of its `export_suffix`."""
    if isinstance(split, Tokens):
        return (as_text(ids, manifest.classes).encode() for _, ids in _blocks(split.x))
    if isinstance(split, Windows):
        return _steps_as_csv(manifest, split)
    return (_as_csv if manifest.kind == "table" else _as_npz)(manifest, split)


def _steps_as_csv(manifest: Manifest, windows: Windows) -> Iterator[bytes]:
    """In order, with the earlier rows that the first windows look back on. Skipped times stay out."""
    timing, channels = manifest.timing, manifest.facts().feature_names
    assert timing
    yield _lines([[*[", ".join(timing.groups)] * bool(timing.groups), timing.name, *channels]])
    for start, values in _blocks(windows.x):
        places = read_stretches(windows.places, np.array([start]), len(values))[0].tolist()
        cells = np.where(np.isnan(values), "", values.astype(str)).tolist()
        yield _lines(
            [
                [*[str(windows.names[int(series)])] * bool(timing.groups), show_time(timing, time)]
                + [cell and float(cell) for cell in row]
                for (series, time), row in zip(places, cells, strict=True)
                if not math.isnan(time)
            ]
        )


def _blocks(x: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    size = rows_in_a_chunk([32, *x.shape[1:]])
    for start in range(0, len(x), size):
        yield start, read_stretches(x, np.array([start]), min(size, len(x) - start))[0]


def _as_csv(manifest: Manifest, split: Split) -> Iterator[bytes]:
    """The inputs as a model gets them, in the data's own units and words, and the label last."""
    yield _lines([[*(column.name for column in manifest.columns), manifest.label or "y"]])
    for x, y in _chunks(split):
        labels = [manifest.classes[each] if manifest.classes else float(str(each)) for each in y]
        yield _lines(
            [[*cells_of(row, manifest.columns), label] for row, label in zip(x, labels, strict=True)]
        )


def _as_npz(manifest: Manifest, split: Split) -> Iterator[bytes]:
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
