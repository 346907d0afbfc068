"""One call from a file, from text or from arrays to a prepared dataset."""

import io
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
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


def stored(dataset: PreparedDataset):
    """All that a model learns from. Two spellings of one table agree in it."""
    manifest = dataset.manifest
    columns = [(column.name, column.categories, column.missing) for column in manifest.columns]
    return manifest.content_hash, manifest.label, columns, manifest.scaling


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


def saved(image: Image.Image, format="PNG", **options) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def png(size, bits, colour_type, lines) -> bytes:
    """For what Pillow cannot write."""

    def chunk(kind, content):
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    header = struct.pack(">IIBBBBB", *size, bits, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + line for line in lines))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def workbook(**sheets) -> bytes:
    """A sheet is a list of rows, or values by their addresses."""
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, content in sheets.items():
        sheet = book.create_sheet(name)
        if isinstance(content, dict):
            for address, value in content.items():
                sheet[address] = value
        else:
            for row in content:
                sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()
