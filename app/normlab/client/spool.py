"""A tracked run's records on its own machine, where they wait until the service has them.

A spool is a folder, named by the run's key:

    run.json                  the request that starts the run, and its id once it has one
    lock                      held by the process that writes or sends
    000001.jsonl              events, one a line
    000002-last-500.weights   a checkpoint in the safetensors format, with its name and step

A file is removed once the service has stored it, and the folder with its last file.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from normlab.errors import Conflict
from normlab.events import TrackingRequest

# Small enough that a backlog goes out in requests that neither side spends long on.
SEGMENT_BYTES = 500_000

_HEADER, _EVENTS, _WEIGHTS = "run.json", ".jsonl", ".weights"


class Header(BaseModel):
    format_version: Literal[1] = 1
    request: TrackingRequest
    run_id: int | None = None


class InUse(Conflict):
    """Another process holds the spool."""


def spool_root(given: str | os.PathLike[str] | None = None) -> Path:
    """Absolute, since a script may change its working directory."""
    return Path(given or os.environ.get("NORMLAB_SPOOL_DIR") or "~/.normlab/spool").expanduser().absolute()


def find_spools(root: Path) -> list[Path]:
    """Those in a folder, the oldest first, or the folder itself if it is one."""
    headers = [root / _HEADER] if (root / _HEADER).exists() else root.glob(f"*/{_HEADER}")
    return sorted(header.parent for header in headers)


class Spool:
    """One thread may append events while another saves weights and a third sends."""

    def __init__(self, folder: Path, header: Header | None = None) -> None:
        """Opens the spool in `folder` or, given a `header`, makes it unless it exists."""
        self.folder = folder
        if header is not None:
            folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InUse(f"{folder} is in use: its run is still going, or is being sent.") from None

        if header is not None:
            self.write_header(header)
        else:
            self.header = self._read_header()
        self._serial = max(map(_serial_of, self._files(_EVENTS, _WEIGHTS)), default=0)
        self._open_segment: Path | None = None
        self._naming = threading.RLock()

    @property
    def key(self) -> str:
        return self.folder.name

    def write_header(self, header: Header) -> None:
        self.header = header
        self._write_whole(
            self.folder / _HEADER, lambda path: path.write_bytes(header.model_dump_json().encode())
        )

    def append(self, events: Sequence[bytes]) -> None:
        with self._naming:
            # It stays closed if the write fails, so that a torn line can only be a file's last.
            segment, self._open_segment = self._open_segment or self._next_path(_EVENTS), None
            with segment.open("ab") as file:
                file.writelines(event + b"\n" for event in events)
                size = file.tell()
            self._open_segment = segment if size < SEGMENT_BYTES else None

    def add_weights(self, ref: str, step: int, write: Callable[[Path], object]) -> None:
        """They replace any with the same `ref` that are still waiting."""
        superseded = [path for path in self._files(_WEIGHTS) if ref_and_step(path)[0] == ref]
        self._write_whole(self._next_path(f"-{ref}-{step}{_WEIGHTS}"), write)
        for path in superseded:
            with suppress(OSError):  # It has been sent meanwhile or, on Windows, is being sent.
                path.unlink()

    def waiting(self) -> Iterator[Path]:
        """The files to send, weights before the events that followed them. The newest is closed only when
        its turn comes, so that an outage leaves a few large files and not many small ones.
        """
        with self._naming:
            segments = self._files(_EVENTS)
        for segment in segments:
            with self._naming:
                if segment == self._open_segment:
                    self._open_segment = None
            yield from self._files(_WEIGHTS)
            yield segment
        yield from self._files(_WEIGHTS)

    def is_empty(self) -> bool:
        return not self._files(_EVENTS, _WEIGHTS)

    def close(self) -> None:
        """Removes the folder if nothing waits in it."""
        if is_done := self.is_empty():
            (self.folder / _HEADER).unlink(missing_ok=True)
        self._lock.release()
        if is_done:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _read_header(self) -> Header:
        try:
            return Header.model_validate_json((self.folder / _HEADER).read_bytes())
        except ValidationError:
            self._lock.release()
            raise Conflict(
                f"{self.folder / _HEADER} is damaged, or was written by a newer normlab."
            ) from None

    def _files(self, *suffixes: str) -> list[Path]:
        found = (path for path in self.folder.glob("[0-9]*") if path.suffix in suffixes)
        return sorted(found, key=_serial_of)

    def _next_path(self, ending: str) -> Path:
        with self._naming:
            self._serial += 1
            return self.folder / f"{self._serial:06}{ending}"

    def _write_whole(self, target: Path, write: Callable[[Path], object]) -> None:
        partial = target.with_suffix(".part")
        try:
            write(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def holds_weights(path: Path) -> bool:
    return path.suffix == _WEIGHTS


def ref_and_step(weights: Path) -> tuple[str, int]:
    _, ref, step = weights.stem.split("-")
    return ref, int(step)


def read_events(segment: Path) -> list[bytes]:
    """Without a last line that a crash or a full disk cut short."""
    return segment.read_bytes().split(b"\n")[:-1]


def _serial_of(path: Path) -> int:
    return int(path.stem.partition("-")[0])
