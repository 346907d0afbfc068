"""Shows a few samples as training will see them. Made once, so that showing them costs nothing."""

import base64
import io
import math
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from normlab.datasets.description import Preview, Sample
from normlab.datasets.format import Column, ImageFormat, Manifest, PreparedDataset, Split, Tokens, Windows
from normlab.datasets.series.times import later, show_time
from normlab.datasets.sketches import sketch

SAMPLES = 30
WINDOWS = 12
PASSAGES, PASSAGE = 3, 400
THUMBNAIL = (96, 96)


def make_preview(dataset: PreparedDataset) -> Preview:
    manifest, train = dataset.manifest, dataset.train
    if isinstance(train, Tokens):
        length = min(PASSAGE, len(train))
        starts = np.linspace(0, len(train) - length, min(PASSAGES, len(train) // length)).astype(np.int64)
        texts = [as_text(ids, manifest.classes) for ids in train.stretches(starts, length)]
        places = (f"From character {start + 1:,}" for start in starts)
        return Preview(items=[Sample(label=at, text=text) for at, text in zip(places, texts, strict=True)])
    if isinstance(train, Windows):
        windows = np.linspace(0, len(train) - 1, min(WINDOWS, len(train))).astype(np.intp)
        return Preview(items=[show_sample(manifest, train, row) for row in windows.tolist()])
    rows = _rows_from_each_class(train.y) if manifest.classes else _rows_from_low_to_high(train.y)
    return Preview(items=[show_sample(manifest, train, row) for row in rows])


def show_sample(manifest: Manifest, split: Split, row: int) -> Sample:
    if isinstance(split, Windows):
        curves = np.full((2, split.lookback + split.horizon), np.nan)
        curves[0, : split.lookback] = split.take(np.array([row]))[0, 0]
        curves[1, split.lookback - 1 :] = curves[0, split.lookback - 1], *split.targets(np.array([row]))[0]
        return Sample(label=_window_name(manifest, split, row), image=sketch(curves))
    label = manifest.classes[split.y[row]] if manifest.classes else f"{split.y[row]:.7g}"
    [x] = split.take(np.array([row]))
    if manifest.image:
        return Sample(label=label, image=_data_url(x, manifest.image))
    if manifest.kind == "signal":
        return Sample(label=label, image=sketch(x))
    return Sample(label=label, cells=cells_of(x, manifest.columns))


def as_text(ids: NDArray[np.integer], characters: Sequence[str]) -> str:
    return "".join(map(characters.__getitem__, ids.tolist()))


def _window_name(manifest: Manifest, windows: Windows, row: int) -> str:
    """Its series, and the time of its first target."""
    assert manifest.timing
    first = windows.y[row] + windows.lookback
    places = windows.places[first : first + windows.horizon]
    known = int(np.isnan(places[:, 1]).argmin())
    start = show_time(manifest.timing, later(manifest.timing, float(places[known, 1]), -known))
    name = windows.names[int(places[0, 0])]
    return f"{name}, from {start}" if name else f"From {start}"


def _rows_from_each_class(y: NDArray[np.int64]) -> list[int]:
    by_class = [np.flatnonzero(y == label)[:SAMPLES].tolist() for label in np.unique(y)[:SAMPLES]]
    return [rows[turn] for turn in range(SAMPLES) for rows in by_class if turn < len(rows)][:SAMPLES]


def _rows_from_low_to_high(y: NDArray[np.float32]) -> list[int]:
    places = np.linspace(0, len(y) - 1, min(SAMPLES, len(y))).astype(np.intp)
    return [int(row) for row in np.argsort(y, kind="stable")[places]]


def cells_of(x: NDArray[np.float32], columns: Sequence[Column]) -> list[float | str | None]:
    def cell(value: np.float32, column: Column) -> float | str | None:
        if math.isnan(value):
            return None
        if column.origin:
            moment = datetime.combine(column.origin, time()) + timedelta(
                minutes=round(float(value) * 24 * 60)
            )
            return moment.isoformat(" ", "minutes").removesuffix(" 00:00")
        # By way of text, 39.1 in float32 stays 39.1 and does not become 39.099998474121094.
        return column.categories[int(value)] if column.categories else float(str(value))

    return [cell(value, column) for value, column in zip(x, columns, strict=True)]


def _data_url(x: NDArray[Any], image_format: ImageFormat) -> str:
    pixels = x.transpose(1, 2, 0) if len(x) == 3 else x.mean(axis=0)
    if image_format.resize is None or image_format.depth > 8:  # In any units, so each gets the full contrast.
        pixels = pixels.astype(np.float64) - pixels.min()
        pixels = np.round(pixels * 255 / (pixels.max() or 1))
    image = Image.fromarray(pixels.astype(np.uint8))
    image.thumbnail(THUMBNAIL)
    png = io.BytesIO()
    image.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
