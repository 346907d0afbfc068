"""Recognises the data that a program hands over, and writes it to a file for a service."""

import io
import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from normlab.datasets.images.orientation import upright
from normlab.datasets.packing import zip_in_order
from normlab.datasets.tables.formats import from_records, from_values
from normlab.datasets.tables.table import RawTable
from normlab.errors import Invalid

ImageSource = Image.Image | str | os.PathLike[str]

RAGGED = "The arrays differ in their shapes."
PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}


@dataclass(frozen=True)
class Ragged:
    """Arrays that differ in their shapes, as only signals may."""

    arrays: list[NDArray[Any]]


def recognise(
    data: object, known_names: Collection[str] = ()
) -> RawTable | NDArray[Any] | Ragged | list[ImageSource]:
    """`known_names` are the upload's columns. Unless they are numbers too, 0, 1, 2… are no names."""
    if hasattr(data, "to_frame") and hasattr(getattr(data, "index", None), "tz"):  # A pandas Series in time.
        data = data.to_frame()
    if hasattr(data, "columns"):
        return _from_frame(data, known_names)
    if isinstance(data, Image.Image | Mapping):
        data = [data]
    elif hasattr(data, "__array__") and (array := np.asarray(data)).dtype.kind in "buif":
        return array
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise Invalid.at(
            "file", f"A model cannot predict from {type(data).__name__}. Give a path, rows or images."
        )
    if not (items := list(data)):
        raise Invalid.at("file", "There are no rows or images to predict for.")
    if all(isinstance(item, np.ndarray) and item.dtype.kind in "buif" for item in items):
        if len({item.shape for item in items}) == 1:
            return np.stack(items)
        if all(item.ndim in (1, 2) for item in items):
            return Ragged(items)
        raise Invalid.at("file", RAGGED)
    if all(isinstance(item, Image.Image | str | os.PathLike) for item in items):
        return items
    return _from_rows(items)


def image_names(images: Iterable[ImageSource]) -> list[str]:
    """One that has no file is named by its position, from 0."""
    return [
        str(getattr(image, "filename", "") or position) if isinstance(image, Image.Image) else str(image)
        for position, image in enumerate(images)
    ]


def write_file(data: object, folder: Path) -> Path:
    """A file that reads as `data` itself would."""
    match recognise(data):
        case RawTable() as table if any(table.header):
            return _write_records(table, folder / "rows.jsonl")
        case RawTable() as table:
            array = as_numbers(table)
        case Ragged(arrays):
            return _write_ts(arrays, folder / "signals.ts")
        case list() as images:
            zip_in_order(zip(image_names(images), map(_open, images), strict=True), folder / "images.zip")
            return folder / "images.zip"
        case array:
            pass
    np.save(folder / "array.npy", array)
    return folder / "array.npy"


def _from_frame(frame: Any, known_names: Collection[str]) -> RawTable:
    """pandas' or Polars', neither of which is imported."""
    if hasattr(frame, "itertuples"):
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index()
        rows = frame.itertuples(index=False, name=None)
    elif hasattr(frame, "iter_rows"):
        rows = frame.iter_rows()
    else:
        raise Invalid.at("file", f"A model cannot predict from {type(frame).__name__}. Give a DataFrame.")
    names = list(frame.columns)
    is_unnamed = names == list(range(len(names))) and "0" not in known_names
    return from_values([""] * len(names) if is_unnamed else names, rows)


def _from_rows(rows: list[Any]) -> RawTable:
    """Dicts, or sequences of cells in the upload's order."""
    if isinstance(rows[0], Mapping):
        return from_records(lambda: rows)
    rows = rows if all(hasattr(row, "__len__") and not isinstance(row, str) for row in rows) else [rows]
    return from_values([""] * len(rows[0]), rows)


def _write_records(table: RawTable, path: Path) -> Path:
    """JSON keeps numbers apart from text, so that the upload's decimal mark cannot change them."""
    if len(set(table.names)) < len(table.names):
        raise Invalid.at("file", "Two columns have the same name.")
    with path.open("w", encoding="ascii") as file:
        file.writelines(
            json.dumps(dict(zip(table.names, row.cells, strict=True))) + "\n" for row in table.rows
        )
        if not file.tell():
            raise Invalid.at("file", "The table has no rows to predict for.")
    return path


def _write_ts(signals: list[NDArray[Any]], path: Path) -> Path:
    """The axis in which they differ is the time."""
    is_last = len({signal.shape[-1] for signal in signals}) == 1
    with path.open("w", encoding="ascii") as file:
        file.write("@classLabel false\n@data\n")
        for signal in signals:
            channels = np.atleast_2d(signal.T if is_last else signal).astype(float).tolist()
            file.write(":".join(",".join(map(str, channel)) for channel in channels) + "\n")
    return path


def as_numbers(table: RawTable) -> NDArray[np.float64]:
    try:
        return np.array([[np.nan if cell == "" else cell for cell in row.cells] for row in table.rows], float)
    except ValueError:
        raise Invalid.at("file", "Rows with text need names: give dicts, or a DataFrame.") from None


def _open(image: ImageSource) -> IO[bytes]:
    if not isinstance(image, Image.Image):
        return Path(image).open("rb")
    content = io.BytesIO()
    upright(image).save(content, "PNG" if image.mode in PNG_MODES else "TIFF")
    content.seek(0)
    return content
