"""Recognises what a file holds, and prepares a dataset's folder from it."""

import gzip
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normlab.datasets import idx, images
from normlab.datasets.archive import Archive, Scratch, starts_with
from normlab.datasets.format import Manifest
from normlab.datasets.labels import some_of
from normlab.datasets.npz import read_npz
from normlab.datasets.options import DatasetOptions
from normlab.datasets.writer import Samples, write_dataset
from normlab.errors import Invalid
from normlab.limits import Limits

ACCEPTED = "Upload a table (CSV, TSV or Parquet), an .npz, or a zip of image folders or of IDX files."
TABLE_SUFFIXES = (".csv", ".tsv", ".data", ".parquet", ".csv.gz", ".tsv.gz")
UNSUPPORTED = {
    "a single array, without labels": (b"\x93NUMPY",),
    "a single IDX file, without its partner": idx.MAGICS,
    "a pickle, which is never loaded": (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
    "a single image": (b"\x89PNG", b"\xff\xd8\xff"),
    "an Excel workbook": (b"\xd0\xcf\x11\xe0",),
    "an HDF5 file": (b"\x89HDF",),
    "an archive of another kind than zip": (b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"BZh9"),
}
DAMAGED_ARCHIVE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)


def prepare_file(
    source: Path, folder: Path, options: DatasetOptions | None = None, limits: Limits | None = None
) -> Manifest:
    """Creates `folder`, unless the file is refused. Its content tells its format, not its name."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Scratch(Path(name), limits or Limits())
        try:
            with _read(scratch.gunzipped(source), options or DatasetOptions(), scratch) as samples:
                manifest = write_dataset(samples, scratch.folder / "prepared", scratch.limits)
        except DAMAGED_ARCHIVE as error:
            raise Invalid.at("file", f"The archive is damaged or incomplete: {error}") from None
        except (NotImplementedError, UnicodeDecodeError) as error:
            raise Invalid.at(
                "file", f"Zip the files again with ordinary compression and names: {error}"
            ) from None
        shutil.copytree(scratch.folder / "prepared", folder, copy_function=shutil.move, dirs_exist_ok=True)
    return manifest


@contextmanager
def _read(path: Path, options: DatasetOptions, scratch: Scratch) -> Iterator[Samples]:
    if starts_with(path, (b"PK\x03\x04", b"PK\x05\x06")):
        with zipfile.ZipFile(path) as zip_file:
            yield _read_archive(Archive(zip_file, scratch), options, scratch)
    else:
        yield _read_table(path, options, scratch)


def _read_archive(archive: Archive, options: DatasetOptions, scratch: Scratch) -> Samples:
    names = archive.names
    if "xl/workbook.xml" in names or "content.xml" in names:
        raise Invalid.at("file", "This is a spreadsheet's own format. Save the sheet as CSV (UTF-8).")
    if any(name.endswith(".npy") for name in names):
        return read_npz(archive, options)
    if any(map(idx.is_idx_name, names)):
        return idx.read_idx(archive, options)
    tables = [name for name in names if name.lower().endswith(TABLE_SUFFIXES)]
    if any(map(images.is_image_name, names)):
        return images.read_images(archive, options)
    if len(tables) == 1:
        return _read_table(archive.extract(tables[0]), options, scratch)
    raise Invalid.at("file", f"The archive holds {some_of(names) or 'no files'}. {ACCEPTED}")


def _read_table(path: Path, options: DatasetOptions, scratch: Scratch) -> Samples:
    from normlab.datasets.tables.reader import read_table  # Only tables pay for loading DuckDB.

    for description, magics in UNSUPPORTED.items():
        if starts_with(path, magics):
            raise Invalid.at("file", f"This is {description}. {ACCEPTED}")
    with path.open("rb") as file:
        if file.read(263)[257:] in (b"ustar\0", b"ustar "):
            raise Invalid.at("file", f"This is a tar archive. {ACCEPTED}")
    return read_table(path, options, scratch)
