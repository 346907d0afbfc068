"""Gives the space of deleted rows back to the disk, which SQLite does not do by itself."""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import cast

from normlab.service.store.database import Database

logger = logging.getLogger(__name__)

INCREMENTAL = 2
# A megabyte. Each step holds the write lock, and so few free pages are soon used again.
PAGES_PER_STEP = 256


def enable(database: Database) -> None:
    """Rewrite the file, once, in the layout that can shrink."""
    if database.engine.name != "sqlite":
        return
    with _driver(database) as sqlite:
        if _pragma(sqlite, "auto_vacuum") != INCREMENTAL:
            try:
                sqlite.executescript(
                    "PRAGMA auto_vacuum=INCREMENTAL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"
                )
            except sqlite3.OperationalError as error:  # It takes room for a copy; the service does not.
                logger.warning("Cannot compact the database (%s). The next start tries again.", error)


def shrink(database: Database) -> None:
    if database.engine.name != "sqlite":
        return
    with _driver(database) as sqlite:
        if _pragma(sqlite, "auto_vacuum") != INCREMENTAL:
            return
        for _ in range(_pragma(sqlite, "freelist_count") // PAGES_PER_STEP):
            # The file is cut when the log is written back. A passive checkpoint waits for nobody.
            sqlite.executescript(
                f"PRAGMA incremental_vacuum({PAGES_PER_STEP}); PRAGMA wal_checkpoint(PASSIVE)"
            )
            time.sleep(0.02)  # Other writers poll for the lock, and would never find it free.


@contextmanager
def _driver(database: Database) -> Iterator[sqlite3.Connection]:
    """The driver's own connection, since these statements cannot run inside a transaction."""
    with closing(database.engine.raw_connection()) as pooled:
        yield cast(sqlite3.Connection, pooled.driver_connection)


def _pragma(sqlite: sqlite3.Connection, name: str) -> int:
    ((value,),) = sqlite.execute(f"PRAGMA {name}")
    return int(value)
