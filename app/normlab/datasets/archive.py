"""Opens zip and gzip files within the limits. No name in an archive ever becomes a path on disk."""

import gzip
import tempfile
import zipfile
from pathlib import Path
from typing import IO

from normlab.datasets.litter import is_litter
from normlab.datasets.writer import check_unpacked_size
from normlab.errors import Invalid
from normlab.limits import Limits

GZIP_MAGIC = b"\x1f\x8b"


def starts_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith(magic)


class Scratch:
    """A temporary folder, which counts all that is unpacked into it against the limit."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder = folder
        self.limits = limits
        self._unpacked = 0

    def store(self, stream: IO[bytes] | gzip.GzipFile) -> Path:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            while block := stream.read(2**20):
                self._unpacked += len(block)
                check_unpacked_size(self._unpacked, self.limits)
                file.write(block)
        return Path(file.name)

    def gunzipped(self, path: Path) -> Path:
        """The file itself if it is not compressed."""
        if not starts_with(path, GZIP_MAGIC):
            return path
        with gzip.open(path) as stream:
            return self.store(stream)


class Archive:
    """The files of a zip, by their names with forward slashes, without folders and litter."""

    def __init__(self, zip_file: zipfile.ZipFile, scratch: Scratch) -> None:
        self._zip_file = zip_file
        self._scratch = scratch
        self._entries: dict[str, zipfile.ZipInfo] = {}
        check_unpacked_size(sum(entry.file_size for entry in zip_file.infolist()), scratch.limits)
        for entry in zip_file.infolist():
            name = _checked_name(entry)
            if name in self._entries:
                raise Invalid.at("file", f"The archive holds {name!r} twice.")
            if name and not name.endswith("/") and not is_litter(name):
                self._entries[name] = entry

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def open(self, name: str) -> IO[bytes]:
        return self._zip_file.open(self._entries[name])

    def extract(self, name: str) -> Path:
        with self.open(name) as stream:
            return self._scratch.gunzipped(self._scratch.store(stream))


def _checked_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/").removeprefix("./")
    if name.startswith("/") or name[1:3] == ":/" or ".." in name.split("/"):
        raise Invalid.at("file", f"The archive's entry {name!r} points outside its folder.")
    if entry.external_attr >> 28 == 0o12:
        raise Invalid.at("file", f"The archive's entry {name!r} is a link. Zip the file that it points to.")
    if entry.flag_bits & 1:
        raise Invalid.at("file", "The archive is encrypted. Zip it again without a password.")
    return name
