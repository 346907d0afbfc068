"""Recognises what a file or a folder holds. A file's content tells its format, not its name."""

import gzip
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from normlab.datasets import idx
from normlab.datasets.archive import ZIP_MAGICS, Files, Scratch, open_zip
from normlab.datasets.format import SplitName
from normlab.datasets.packing import files_under
from normlab.datasets.tables.reader import TableFile, naming
from normlab.errors import Invalid

ACCEPTED = (
    "Give a table (CSV, TSV, Excel, Parquet, JSON or ARFF), an .npz, a .ts, "
    "a zip or folder of images, tables or IDX files, or text with `task` set to text."
)
IMAGE = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|....ftypavi|P[4-6]\n"
MARKUP = {
    "a web page (HTML), as a failed download or a link to a preview gives": (
        rb"(?i:(\xef\xbb\xbf)?\s*(<(\?xml|!--)[^>]*>\s*)*<(!doctype html|html|head|body|table|meta)[\s>])"
    ),
    "an XML document": rb"(\xef\xbb\xbf)?\s*<\?xml",
    "JSON under a line that is not JSON, which must be removed": (
        rb'(\xef\xbb\xbf)?((```|//|#)[^\n]*\n)+\s*(\[\s*)?\{\s*"'
    ),
}
UNSUPPORTED = {
    "a PDF document": rb"\s*%PDF-",
    "a Git LFS pointer, not the file that it stands for": rb"version https://git-lfs",
    "a pickle, which is never loaded": rb"\x80[\x02-\x05]",
    "an HDF5 file": rb"\x89HDF",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "an SQLite database": rb"SQLite format 3",
    "an Arrow or Feather file": rb"ARROW1|FEA1",
    "a HEIC image or a video": rb"\0...ftyp(?!avi)",
    "a tar archive": rb".{257}ustar[\0 ]",
    "an archive of another kind than zip": rb"7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|BZh[1-9]1AY|\x28\xb5\x2f\xfd",
}
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
DAMAGED_ARCHIVE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)


@dataclass(frozen=True)
class SingleFile:
    kind: Literal["table", "image", "npy", "idx"]
    path: Path


@contextmanager
def open_upload(path: Path, scratch: Scratch, is_text: bool = False) -> Iterator[SingleFile | Files]:
    """Damage that shows only while an archive is read is reported here too."""
    try:
        if path.is_dir():
            members = {unicodedata.normalize("NFC", name): path / name for name in files_under(path)}
            yield Files(members, scratch)
            return
        path = scratch.gunzipped(path)
        with path.open("rb") as file:
            head = file.read(4096)
        if not head.startswith(ZIP_MAGICS):
            yield SingleFile(_recognise(head, is_text), path)
            return
        with open_zip(path, scratch) as files:
            if "word/document.xml" in files.names or "ppt/presentation.xml" in files.names:
                raise Invalid.at("file", f"This is a Word or PowerPoint document. {ACCEPTED}")
            yield SingleFile("table", path) if WORKBOOK_PARTS.intersection(files.names) else files
    except DAMAGED_ARCHIVE as error:
        raise Invalid.at("file", f"The archive is damaged or incomplete: {error}") from None
    except (NotImplementedError, UnicodeDecodeError) as error:
        raise Invalid.at(
            "file", f"Zip the files again with ordinary compression and names: {error}"
        ) from None


def table_files(files: Files, tables: Mapping[str, SplitName]) -> list[TableFile]:
    for name in tables:
        with naming(name), files.path(name).open("rb") as file:
            _recognise(file.read(4096))
    return [
        TableFile(files.path(name), name if len(tables) > 1 else "", split) for name, split in tables.items()
    ]


def _recognise(head: bytes, is_text: bool = False) -> Literal["table", "image", "npy", "idx"]:
    for description, pattern in (UNSUPPORTED if is_text else MARKUP | UNSUPPORTED).items():
        if re.match(pattern, head, re.DOTALL):
            raise Invalid.at("file", f"This is {description}. {ACCEPTED}")
    if re.match(IMAGE, head, re.DOTALL):
        return "image"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    return "idx" if head.startswith(idx.MAGICS) else "table"
