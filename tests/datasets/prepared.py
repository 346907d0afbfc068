"""One call from a file, from text or from arrays to a prepared dataset."""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from normlab.datasets.format import PreparedDataset, open_dataset
from normlab.datasets.options import DatasetOptions
from normlab.datasets.prepare import prepare_file


def from_file(folder: Path, source: Path, **options) -> PreparedDataset:
    prepare_file(source, folder, DatasetOptions(**options))
    return open_dataset(folder)


def from_content(folder: Path, content: str | bytes, **options) -> PreparedDataset:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "upload")
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        return from_file(folder, source, **options)


def from_arrays(folder: Path, options=None, **arrays) -> PreparedDataset:
    """Takes x and y, or x_train, y_train and so on."""
    return from_content(folder, npz(**arrays), **(options or {}))


def npz(**arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def zipped(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def idx(array) -> bytes:
    sizes = b"".join(size.to_bytes(4) for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def picture(colour, size=(4, 4), mode="RGB", format="PNG", **save_options) -> bytes:
    buffer = io.BytesIO()
    Image.new(mode, size, colour).save(buffer, format, **save_options)
    return buffer.getvalue()
