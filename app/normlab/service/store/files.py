"""File storage: flat folders that are written once, in a local folder or on S3."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from normlab.errors import CannotStart, Unavailable
from normlab.records import StoredFile
from normlab.service.scratch import temporary_folder
from normlab.settings import Settings

CHUNK_BYTES = 1 << 20
# What a network share gives until it is back. s3fs gives EREMOTEIO for HTTP 500, EBUSY for 503, and EIO for
# a status that it does not know, such as a proxy's 502.
OUTAGE_ERRNOS = {
    "EIO",
    "EREMOTEIO",
    "EBUSY",
    "ESTALE",
    "EHOSTDOWN",
    "EHOSTUNREACH",
    "ENETDOWN",
    "ENETUNREACH",
}
# Their errors share no base with Python's, and they are only there with the `s3` extra.
S3_LIBRARIES = {"botocore", "aiobotocore", "aiohttp"}


def describe_files(folder: Path) -> list[StoredFile]:
    return [_describe(path) for path in sorted(folder.iterdir())]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe(path: Path) -> StoredFile:
    return StoredFile(name=path.name, size=path.stat().st_size, sha256=sha256_of(path))


@contextmanager
def _outages_as_unavailable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (
            isinstance(error, ConnectionError | TimeoutError)
            or (isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in OUTAGE_ERRNOS)
            or type(error).__module__.partition(".")[0] in S3_LIBRARIES
        ):
            raise Unavailable(f"The storage cannot be reached: {error}") from error
        raise


@dataclass(frozen=True)
class CachedCopy:
    folder: str
    size: int
    used_at: float


class Storage:
    """A folder exists once a database row names it, so a half-written one is never seen."""

    def __init__(self, url: str, cache: Path) -> None:
        try:
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except ImportError:
            raise CannotStart("S3 storage needs its driver: install normlab with the `s3` extra.") from None
        except ValueError:
            raise CannotStart(
                "NORMLAB_STORAGE_URL must be a folder, or look like s3://bucket/prefix."
            ) from None
        self._is_local = isinstance(self._files, LocalFileSystem)
        self._cache = cache

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.storage_url or str(settings.data_dir / "files"), settings.data_dir / "cache")

    def create(self) -> None:
        """A new folder is its owner's alone. One that exists keeps the permissions that it was given."""
        if self._is_local:
            Path(self._root).mkdir(0o700, parents=True, exist_ok=True)

    def local_folders(self) -> list[Path]:
        """Where this machine's disk has stored files, or copies of them."""
        return [Path(self._root) if self._is_local else self._cache]

    def require_writable(self, folder: str) -> None:
        """A backup that root has copied back can be read, but every run would fail at its first save."""
        path = Path(self._path(folder))
        if self._is_local and path.exists() and not os.access(path, os.W_OK):
            raise CannotStart(
                f"User {os.getuid()} cannot write to {path}. "
                f"Give it the storage, as root: chown -R {os.getuid()} {self._root}"
            )

    @_outages_as_unavailable()
    def put(self, source: Path, folder: str) -> None:
        """Move the files of `source` into storage, durably. After a failure it may be called again."""
        target = self._path(folder)
        if self._is_local:
            _move_durably(source, Path(target))
        else:
            for path in source.iterdir():
                self._files.put_file(str(path), f"{target}/{path.name}")
        shutil.rmtree(source)

    @_outages_as_unavailable()
    def get(self, folder: str, target: Path) -> None:
        """Copy a stored folder's files into `target`."""
        names = self.names(folder)
        if not names:
            raise FileNotFoundError(f"{folder} is missing from storage")
        target.mkdir(parents=True, exist_ok=True)
        for name in names:
            self._files.get_file(self._path(f"{folder}/{name}"), str(target / name))

    @_outages_as_unavailable()
    def get_whole(self, folder: str, file: StoredFile, target: Path) -> bool:
        """Copy one file into the folder `target`, and say whether it is there and undamaged."""
        try:
            self._files.get_file(self._path(f"{folder}/{file.name}"), str(target / file.name))
        except FileNotFoundError:
            return False
        return _describe(target / file.name) == file

    def has_whole(self, folder: str, file: StoredFile) -> bool:
        """Going by its size alone."""
        try:
            return self.size(f"{folder}/{file.name}") == file.size
        except FileNotFoundError:
            return False

    def local(self, folder: str) -> Path:
        """The folder on this machine, to be read only. A remote one is downloaded into the cache."""
        if self._is_local:
            return Path(self._path(folder))
        cached = self._cache / folder
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            (partial := self._cache / "partial").mkdir(exist_ok=True)
            with temporary_folder(partial) as staging:
                download = staging / "download"
                self.get(folder, download)
                with suppress(OSError):  # Another process has cached it meanwhile.
                    download.rename(cached)
        os.utime(cached)
        return cached

    def cached_copies(self) -> list[CachedCopy]:
        if self._is_local:  # Then a folder of this name is not the service's.
            return []
        copies = []
        for path in self._cache.glob("*/*"):
            with suppress(FileNotFoundError, NotADirectoryError):  # Another process drops copies too.
                if path.parent.name != "partial":
                    size = sum(file.stat().st_size for file in path.iterdir())
                    copies.append(CachedCopy(f"{path.parent.name}/{path.name}", size, path.stat().st_mtime))
        return copies

    def drop_cached(self, folder: str) -> bool:
        """Whether `local` gives a copy, which it will now download anew."""
        shutil.rmtree(self._cache / folder, ignore_errors=True)
        return not self._is_local

    @_outages_as_unavailable()
    def size(self, file: str) -> int:
        return int(self._files.size(self._path(file)))

    def read(self, file: str, start: int, stop: int) -> Iterator[bytes]:
        with _outages_as_unavailable(), self._files.open(self._path(file), "rb") as stream:
            stream.seek(start)
            for offset in range(start, stop, CHUNK_BYTES):
                yield stream.read(min(CHUNK_BYTES, stop - offset))

    @_outages_as_unavailable()
    def names(self, folder: str) -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._files.ls(self._path(folder), detail=False)]
        except FileNotFoundError:
            return []

    @_outages_as_unavailable()
    def remove(self, folder: str) -> None:
        """Whoever writes into the folder meanwhile has to remove what they wrote."""
        if self._is_local:
            shutil.rmtree(self._path(folder), onerror=_raise_unless_changed_meanwhile)
        else:
            with suppress(FileNotFoundError):
                self._files.rm(self._path(folder), recursive=True)
        self.drop_cached(folder)

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}"


def _raise_unless_changed_meanwhile(
    _function: object, _path: str, raised: tuple[Any, BaseException, Any]
) -> None:
    if getattr(raised[1], "errno", None) not in (errno.ENOENT, errno.ENOTEMPTY):
        raise raised[1]


def _move_durably(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        shutil.move(path, target / path.name)
    for path in [*target.iterdir(), target, target.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
