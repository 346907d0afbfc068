"""Disk space that is set aside for SQLite, which has to write in order to delete."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from sqlalchemy.exc import OperationalError

from normlab.errors import DISK_FULL

T = TypeVar("T")

RESERVE_BYTES = 16 * 2**20
# It is given up a part at a time, because runs that wait for space take whatever is left over.
PART_BYTES = 2**18


class Reserve:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock = threading.Lock()

    def create(self) -> None:
        self._file.touch()
        self.refill()

    def refill(self) -> None:
        """As far as there is room."""
        if not self._file.exists():
            return
        try:
            with self._lock, self._file.open("ab", buffering=0) as file:
                while (missing := RESERVE_BYTES - file.tell()) > 0:
                    file.write(os.urandom(min(missing, PART_BYTES)))  # Some file systems compress zeros.
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise

    def spend_on(self, action: Callable[[], T]) -> T:
        """Repeats `action` while SQLite finds the disk full, giving up twice as much space each time."""
        part = PART_BYTES
        with self._lock:  # Or `refill` would take the space back.
            while True:
                try:
                    return action()
                except OperationalError as error:
                    if not (_may_be_a_full_disk(error) and self._give_up(part)):
                        raise
                part *= 2

    def _give_up(self, size: int) -> bool:
        held = self._file.stat().st_size if self._file.exists() else 0
        if held:
            os.truncate(self._file, max(held - size, 0))
        return held > 0


def _may_be_a_full_disk(error: OperationalError) -> bool:
    """SQLite reports an exhausted quota, or no room for the index of its log, as an I/O error."""
    return getattr(error.orig, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))
