"""Folders in storage that nothing needs. A row remembers each, so a kill or an outage leaves none behind.

A folder that merely has no row is never removed: the database may be the wrong one, or an old backup.
"""

import logging
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from normlab.errors import Unavailable
from normlab.service.store.columns import now
from normlab.service.store.database import Database
from normlab.service.store.files import Storage
from normlab.service.store.tables import Discard

logger = logging.getLogger(__name__)

LONGEST_UPLOAD_SECONDS = 24 * 3600


def add(session: Session, folders: Collection[str], seconds: float = 0) -> None:
    """Have them removed once `seconds` have passed."""
    if folders:
        session.execute(insert(Discard).values(due_at=now(seconds)), [{"folder": each} for each in folders])


def put_provisionally(database: Database, storage: Storage, source: Path, folder: str) -> None:
    """Store a folder that is discarded unless the transaction that names it calls `keep`."""
    with database.writing() as session:
        add(session, [folder], LONGEST_UPLOAD_SECONDS)
    try:
        storage.put(source, folder)
    except Exception:
        remove_early(storage, [folder])
        raise


def keep(session: Session, folder: str) -> None:
    session.execute(delete(Discard).filter_by(folder=folder))


def remove_early(storage: Storage, folders: Collection[str]) -> None:
    """Free their space now, if the storage allows. Their rows remain, for whatever is written after this."""
    try:
        for folder in folders:
            storage.remove(folder)
    except (OSError, Unavailable) as error:
        logger.warning("Files that are no longer needed will be removed later: %s", error)


def remove_due(database: Database, storage: Storage) -> None:
    with database.reading() as session:
        due = session.scalars(select(Discard.folder).where(Discard.due_at <= now()).limit(10_000)).all()
    for folder in due:
        storage.remove(folder)
    if due:
        with database.writing() as session:
            session.execute(delete(Discard).where(Discard.folder.in_(due)))
