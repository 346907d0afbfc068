"""Opens zip and gzip files within the limits. No name in an archive ever becomes a path on disk."""

import gzip
import struct
import tempfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from normlab.datasets.system_files import is_system_file
from normlab.errors import Invalid, TooLarge
from normlab.limits import Limits, setting_name

GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")


def starts_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(magic)


def check_limit(found: int, limit: str, limits: Limits, finding: str) -> None:
    """`finding` is the start of a sentence, with {} for what was found."""
    if found > (most := getattr(limits, limit)):
        raise TooLarge(
            f"{finding.replace('{}', f'{found:,}')}, and the limit is {most:,} ({setting_name(limit)})."
        )


def check_unpacked_size(size: int, limits: Limits) -> None:
    check_limit(size, "max_unpacked_bytes", limits, "Unpacked, the data takes at least {} bytes")


class Scratch:
    """A temporary folder, which counts all that is unpacked into it against the limit."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder = folder
        self.limits = limits
        self._unpacked = 0

    def new_file(self) -> Path:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            return Path(file.name)

    def store(self, stream: IO[bytes] | gzip.GzipFile) -> Path:
        with (path := self.new_file()).open("wb") as file:
            while block := stream.read(2**20):
                self._unpacked += len(block)
                check_unpacked_size(self._unpacked, self.limits)
                file.write(block)
        return path

    def gunzipped(self, path: Path) -> Path:
        """The file itself if it is not compressed."""
        if not starts_with(path, GZIP_MAGIC):
            return path
        with gzip.open(path) as stream:
            return self.store(stream)


class Files:
    """The files of a zip, a folder or a list, by their names with forward slashes."""

    def __init__(self, members: Mapping[str, Path | Callable[[], IO[bytes]]], scratch: Scratch) -> None:
        self._members = members
        self._extracted: dict[str, Path] = {}
        self.names = list(members)
        self.scratch = scratch

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        return member.open("rb") if isinstance(member, Path) else member()

    def path(self, name: str) -> Path:
        """The file on disk, unpacked."""
        if name not in self._extracted:
            member = self._members[name]
            if not isinstance(member, Path):
                with member() as stream:
                    member = self.scratch.store(stream)
            self._extracted[name] = self.scratch.gunzipped(member)
        return self._extracted[name]


@contextmanager
def open_zip(path: Path, scratch: Scratch) -> Iterator[Files]:
    """Without folders and system files."""
    check_limit(_count_entries(path), "max_archive_entries", scratch.limits, "The zip has {} entries")
    try:
        # macOS and Info-ZIP write names in UTF-8 without saying so. Only others mean the standard's cp437.
        zip_file = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        zip_file = zipfile.ZipFile(path)
    with zip_file:
        check_unpacked_size(sum(entry.file_size for entry in zip_file.infolist()), scratch.limits)
        members: dict[str, Callable[[], IO[bytes]]] = {}
        for entry in zip_file.infolist():
            name = _checked_name(entry)
            if name in members:
                raise Invalid.at("file", f"The archive holds {name!r} twice.")
            if name and not name.endswith("/") and not is_system_file(name):
                members[name] = partial(zip_file.open, entry)
        yield Files(members, scratch)


def _count_entries(path: Path) -> int:
    """`zipfile` builds an object for each entry before it can be asked how many there are."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(start := max(0, size - 2**17))
        tail = file.read()
        if not 0 <= (end := tail.rfind(b"PK\x05\x06")) <= len(tail) - 22:
            return 0  # `zipfile` will say that it is damaged.
        [directory_size] = struct.unpack_from("<I", tail, end + 12)
        if end >= 76 and tail.startswith(b"PK\x06\x06", end - 76):  # The record of Zip64.
            end -= 76
            [directory_size] = struct.unpack_from("<Q", tail, end + 40)
        file.seek(max(0, start + end - directory_size))
        return sum(block.count(b"PK\x01\x02") for block in iter(partial(file.read, 2**22), b""))


def _checked_name(entry: zipfile.ZipInfo) -> str:
    name = unicodedata.normalize("NFC", entry.filename).replace("\\", "/").removeprefix("./")
    if name.startswith("/") or name[1:3] == ":/" or ".." in name.split("/"):
        raise Invalid.at("file", f"The archive's entry {name!r} points outside its folder.")
    if entry.external_attr >> 28 == 0o12:
        raise Invalid.at("file", f"The archive's entry {name!r} is a link. Zip the file that it points to.")
    if entry.flag_bits & 1:
        raise Invalid.at("file", "The archive is encrypted. Zip it again without a password.")
    return name
