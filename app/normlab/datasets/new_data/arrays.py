"""New samples that come as arrays, for a model of a table or of images."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from normlab.datasets.arrays import Arrays, label_of_each_row
from normlab.datasets.format import SPLITS, ImageFormat, Manifest
from normlab.datasets.images.pixels import to_pixels
from normlab.datasets.new_data.encoded import Chunk, Encoded, Report
from normlab.datasets.new_data.rows import Inputs, PlaceOf, RowEncoder
from normlab.datasets.new_data.tables import stored_reading
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables.cells import Cell, to_cell
from normlab.datasets.writer import rows_in_a_chunk
from normlab.errors import Invalid

Part = tuple[str, Iterable[NDArray[Any]], NDArray[Any] | None]
"""An array's name, its samples in chunks, and their labels."""


def from_stored(manifest: Manifest, arrays: Arrays, options: ReadingOptions) -> Encoded:
    """The splits that it has, one after the other."""
    parts: list[Part] = []
    for split in SPLITS:
        if x := arrays.xs.get(split):
            if x.dtype.kind not in "buif":
                raise Invalid.at("file", f"{x.name} holds {x.dtype}, but samples must be real numbers.")
            if len(arrays.xs) == 1 and _is_one_sample(x.shape, manifest):
                return from_array(manifest, x.mapped(), options)
            y = arrays.ys.get(split)
            parts.append((x.name, x.chunks(x.dtype), label_of_each_row(y, x) if y else None))
    if not parts:
        raise Invalid.at("file", "There are labels, but no samples to predict for.")
    rows = sum(x.shape[0] for x in arrays.xs.values())
    return _encode(manifest, parts, rows, options, Report(warnings=arrays.warnings))


def from_array(manifest: Manifest, x: NDArray[Any], options: ReadingOptions) -> Encoded:
    if not x.size:
        raise Invalid.at("file", f"The array has the shape {x.shape}, so it holds no samples.")
    x = x[None] if _is_one_sample(x.shape, manifest) else np.atleast_1d(x)
    size = rows_in_a_chunk(x.shape[1:])
    chunks = (x[start : start + size] for start in range(0, len(x), size))
    return _encode(manifest, [("x", chunks, None)], len(x), options, Report())


def _is_one_sample(shape: tuple[int, ...], manifest: Manifest) -> bool:
    if not manifest.image:
        return shape == manifest.shape
    channels = manifest.shape[0]
    return len(shape) == 2 or (len(shape) == 3 and (channels > 1 or shape == (*manifest.image.size, 1)))


def _encode(
    manifest: Manifest, parts: list[Part], rows: int, options: ReadingOptions, report: Report
) -> Encoded:
    encoder = RowEncoder(manifest, stored_reading(manifest, options), report)
    has_labels = any(y is not None for _, _, y in parts)

    def as_rows(x: NDArray[Any], place_of: PlaceOf) -> Inputs:
        if (x := x[:, None] if x.ndim == 1 else x).shape[1:] != manifest.shape:
            raise _misshapen(x, manifest)
        return encoder.inputs(map(_cells, x.T), place_of)

    def as_images(x: NDArray[Any], place_of: PlaceOf) -> tuple[NDArray[Any], None]:
        assert manifest.image
        channels = options.channels or manifest.reading.channels
        return _as_images(x, manifest, manifest.image, channels, place_of), None

    convert = as_images if manifest.image else as_rows

    def chunks() -> Iterator[Chunk]:
        for name, xs, y in parts:
            start = 0
            for x in xs:
                place_of = _places(name, start)
                cells = [""] * len(x) if y is None else _cells(y[start : start + len(x)])
                inputs, notes = convert(x, place_of)
                yield Chunk(inputs, {}, encoder.labels(cells, place_of) if has_labels else None, notes)
                start += len(x)

    return Encoded(rows, [], has_labels, chunks(), report)


def _cells(values: NDArray[Any]) -> list[Cell]:
    return [
        to_cell(value) for value in (values.astype(np.int8) if values.dtype == np.bool else values).tolist()
    ]


def _places(name: str, start: int) -> PlaceOf:
    return lambda row: f"{name}[{start + row}]"


def _as_images(
    x: NDArray[Any],
    manifest: Manifest,
    image: ImageFormat,
    channels: str | None,
    place_of: PlaceOf,
) -> NDArray[Any]:
    if x.ndim not in (3, 4):
        raise _misshapen(x, manifest)
    layouts = [x[:, None]] if x.ndim == 3 else [x, x.transpose(0, 3, 1, 2)]
    layouts = layouts[::-1] if channels == "last" else layouts
    for layout in layouts:
        if layout.shape[1:] == manifest.shape:
            return _checked_pixels(layout, manifest, place_of)
    for layout in layouts:
        if image.resize and x.dtype == np.uint8 and layout.shape[1] in (1, 3, 4):  # Resized as files are.
            pictures = (each[0] if len(each) == 1 else each.transpose(1, 2, 0) for each in layout)
            return np.stack([to_pixels(Image.fromarray(each), image, place_of(0)) for each in pictures])
    raise _misshapen(x, manifest)


def _checked_pixels(x: NDArray[Any], manifest: Manifest, place_of: PlaceOf) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        x = np.array(x, np.uint8 if x.dtype in (np.uint8, np.bool) else np.float32, order="C")
    for row in np.argwhere(~np.isfinite(x))[:1, 0]:
        raise Invalid.at("file", f"{place_of(row)} holds a value that is no finite float32.")
    usual = max(manifest.scaling.mean) + max(manifest.scaling.std)
    if (usual > 4 and x.dtype != np.uint8 and 0 < x.max() <= 1) or (
        usual < 4 and x.mean() > 20 * max(usual, 1)
    ):
        raise Invalid.at(
            "file",
            f"These pixels reach {x.max():.3g}, and most of the dataset's are up to {usual:.3g}. "
            "Give them in the dataset's own scale.",
        )
    return x


def _misshapen(x: NDArray[Any], manifest: Manifest) -> Invalid:
    wanted = "×".join(map(str, manifest.shape))
    return Invalid.at(
        "file", f"The array's samples have the shape {x.shape[1:]}, and the model takes N×{wanted}."
    )
