"""A tracked run's records on its own machine, where they wait until the service has them.

A spool is a folder that only its owner can read, named by the run's key:

    run.json                       the request that starts the run, its id once it has one, and who writes
    lock                           held by the process that writes or sends
    000001.jsonl                   events, one a line
    000001-refused-5c1e07aa.jsonl  events that the service would not take
    000002-last-500.weights        a checkpoint in the safetensors format, with its name and step

A file is removed once the service has stored it, and the folder with its last file. Files may also be moved
to another machine while the run goes on, so no name is used twice.
"""

import os
import re
import secrets
import shutil
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

import psutil
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from normlab.errors import Conflict
from normlab.schema.events import TrackingRequest

# Small enough that a backlog goes out in requests that neither side spends long on.
SEGMENT_BYTES = 500_000
DEFAULT_ROOT = "~/.normlab/spool"

_HEADER, _EVENTS, _WEIGHTS = "run.json", ".jsonl", ".weights"
_KEY = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{32}")
# A process's start is reckoned from the machine's, which moves when its clock is set.
_CLOCK_SLACK_SECONDS = 60


class Writer(BaseModel):
    """The process that trains."""

    host: str
    pid: int
    started_at: float
    folder_inode: int
    """It tells the spool from a copy."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        started_at, inode = psutil.Process().create_time(), folder.stat().st_ino
        return cls(host=socket.gethostname(), pid=os.getpid(), started_at=started_at, folder_inode=inode)

    def is_running(self) -> bool | None:
        """None if it is on another machine."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started_at) < _CLOCK_SLACK_SECONDS
            return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False


class Header(BaseModel):
    format_version: Literal[1, 2] = 2
    request: TrackingRequest
    run_id: int | None = None
    writer: Writer | None = None
    """Null once it has closed the spool, and in version 1."""


class InUse(Conflict):
    """Another process holds the spool."""


def spool_root(given: str | os.PathLike[str] | None = None) -> Path:
    """Absolute, since a script may change its working directory."""
    return Path(given or os.environ.get("NORMLAB_SPOOL_DIR") or DEFAULT_ROOT).expanduser().absolute()


def find_spools(root: Path) -> list[Path]:
    """Those in a folder, the oldest first, or the folder itself if it is one."""
    return [root] if _is_spool(root) else sorted(filter(_is_spool, root.glob("*/")))


class Spool:
    """One thread may append events while another saves weights and a third sends."""

    def __init__(self, folder: Path, header: Header | None = None, last_serial: int = 0) -> None:
        """Opens the spool in `folder` or, given a `header`, makes it for this process to write to.

        last_serial: that of an earlier `Spool` of this run, whose files may have been moved away.
        """
        self.folder = folder
        self._is_writer = header is not None
        if self._is_writer:
            self._make_folder()
        self._lock = FileLock(folder / "lock", thread_local=False)
        self._naming = threading.RLock()
        in_use = InUse(f"{folder} is in use: its run is still going, or is being sent.")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise in_use from None

        self.header: Header | None = None
        """None if it has been moved away with the run's earlier records."""
        if header is not None:
            self.write_header(header.model_copy(update={"writer": Writer.of(folder)}))
        else:
            self.header = self._read_header()
            if self._is_original() and self.is_writer_running():  # Its lock has been moved away.
                self._lock.release()
                raise in_use
        self.last_serial = max([last_serial, *map(_serial_of, _records(folder, _EVENTS, _WEIGHTS))])
        self._open_segment: Path | None = None
        self._aside: Path | None = None

    @property
    def key(self) -> str:
        return self.folder.name

    def write_header(self, header: Header) -> None:
        with self._naming:
            self.header, content = header, header.model_dump_json().encode()
            self._write_whole(self.folder / _HEADER, lambda path: path.write_bytes(content))

    def append(self, events: Sequence[bytes]) -> None:
        with self._naming:
            self._restore_header()
            # It stays closed if the write fails, so that a torn line can only be a file's last.
            segment, self._open_segment = self._open_segment, None
            self._open_segment = _append(events, segment, lambda: self._next_path(_EVENTS))[1]

    def set_aside(self, events: Sequence[bytes], source: Path) -> Path:
        """Keeps the refused events of the segment `source` in a file that gathers them, and returns that."""
        name = f"{_serial_of(source):06}-refused-{secrets.token_hex(4)}{_EVENTS}"
        segment, self._aside = self._aside, None
        written, self._aside = _append(events, segment, lambda: self.folder / name)
        return written

    def add_weights(self, ref: str, step: int, write: Callable[[Path], object]) -> None:
        """They replace any with the same `ref` that are still waiting."""
        self._restore_header()
        superseded = [path for path in self.weights() if ref_and_step(path)[0] == ref]
        self._write_whole(self._next_path(f"-{ref}-{step}{_WEIGHTS}"), write)
        for path in superseded:
            with suppress(OSError):  # It has been sent meanwhile or, on Windows, is being sent.
                path.unlink()

    def segments(self) -> list[Path]:
        with self._naming:
            return _records(self.folder, _EVENTS)

    def weights(self) -> list[Path]:
        return _records(self.folder, _WEIGHTS)

    def close_segment(self, segment: Path) -> None:
        """Only when its turn comes, so that an outage leaves a few large files and not many small ones."""
        with self._naming:
            if segment == self._open_segment:
                self._open_segment = None

    def is_empty(self) -> bool:
        return not _records(self.folder, _EVENTS, _WEIGHTS)

    def is_writer_running(self) -> bool | None:
        """None where that cannot be known: of a copy from another machine."""
        if self.header is None or self.header.writer is None:
            return False
        is_running = self.header.writer.is_running()
        # On a shared disk or a container's volume, a writer that ran would hold the lock.
        return False if is_running is None and self._is_original() else is_running

    def last_written(self) -> datetime:
        files = _records(self.folder, _EVENTS, _WEIGHTS) or [self.folder]
        return datetime.fromtimestamp(max(path.stat().st_mtime for path in files), UTC)

    def close(self, *, discard: bool = False) -> None:
        """Removes the folder if nothing waits in it."""
        if is_done := discard or self.is_empty():
            (self.folder / _HEADER).unlink(missing_ok=True)
        elif self._is_writer and self.header:
            with suppress(OSError):  # On a full disk, the old header serves once this process has ended.
                self.write_header(self.header.model_copy(update={"writer": None}))
        self._lock.release()
        if is_done:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.folder.parent == spool_root(DEFAULT_ROOT):  # An older release left it open to all.
            self.folder.parent.chmod(0o700)
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def _restore_header(self) -> None:
        if self.header and not (self.folder / _HEADER).exists():
            self._make_folder()
            self.write_header(self.header)

    def _is_original(self) -> bool:
        writer = self.header.writer if self.header else None
        return writer is not None and writer.folder_inode == self.folder.stat().st_ino

    def _read_header(self) -> Header | None:
        try:
            return Header.model_validate_json((self.folder / _HEADER).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            self._lock.release()
            raise Conflict(
                f"{self.folder / _HEADER} is damaged, or was written by a newer normlab."
            ) from None

    def _next_path(self, ending: str) -> Path:
        with self._naming:
            self.last_serial += 1
            return self.folder / f"{self.last_serial:06}{ending}"

    def _write_whole(self, target: Path, write: Callable[[Path], object]) -> None:
        partial = target.with_suffix(".part")
        try:
            while not _write_and_rename(write, partial, target):
                self._make_folder()
        finally:
            partial.unlink(missing_ok=True)


def _write_and_rename(write: Callable[[Path], object], partial: Path, target: Path) -> bool:
    """False if the file was moved away in between."""
    write(partial)
    try:
        partial.chmod(0o600)
        partial.replace(target)
    except FileNotFoundError:
        return False
    return True


def _append(
    events: Sequence[bytes], segment: Path | None, new: Callable[[], Path]
) -> tuple[Path, Path | None]:
    """To `segment`, or to a new one if that is gone. Returns the file, and again unless it is full."""
    descriptor, flags = None, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
    with suppress(FileNotFoundError):
        descriptor = os.open(segment, flags) if segment else None
    if segment is None or descriptor is None:
        segment = new()
        descriptor = os.open(segment, flags | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "ab") as file:
        file.writelines(event + b"\n" for event in events)
        return segment, segment if file.tell() < SEGMENT_BYTES else None


def _is_spool(folder: Path) -> bool:
    """The folder's name is enough to send records whose header has gone ahead."""
    has_records = _KEY.fullmatch(folder.name) and _records(folder, _EVENTS, _WEIGHTS)
    return bool(has_records) or os.path.exists(folder / _HEADER)  # noqa: PTH110 (Path raises for another user's)


def _records(folder: Path, *suffixes: str) -> list[Path]:
    return sorted((path for path in folder.glob("[0-9]*") if path.suffix in suffixes), key=_serial_of)


def ref_and_step(weights: Path) -> tuple[str, int]:
    _, ref, step = weights.stem.split("-")
    return ref, int(step)


def read_events(segment: Path) -> list[bytes]:
    """Without a last line that a crash or a full disk cut short."""
    return segment.read_bytes().split(b"\n")[:-1]


def _serial_of(path: Path) -> int:
    return int(path.stem.partition("-")[0])
