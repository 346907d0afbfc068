"""Trims this machine's copies of what remote storage holds. Any of them can be downloaded again."""

import time

from sqlalchemy import select, union
from sqlalchemy.orm import Session

from normlab.service.store.database import Database
from normlab.service.store.files import Storage
from normlab.service.store.tables import Dataset, Model, Run, RunSource, StartingPoint

# A copy that was asked for this lately may be that of a run which has just been claimed.
GRACE_SECONDS = 600


def trim(database: Database, storage: Storage, most_bytes: int) -> None:
    """Drop the copies of what has been deleted, and then the least recently used until the rest fit."""
    if not (copies := storage.cached_copies()):
        return
    with database.reading() as session:
        stored, in_use = _stored(session), _in_use(session)
    total = sum(copy.size for copy in copies if copy.folder in stored)
    for copy in sorted(copies, key=lambda copy: copy.used_at):
        is_idle = copy.folder not in in_use and copy.used_at < time.time() - GRACE_SECONDS
        if copy.folder not in stored:
            storage.drop_cached(copy.folder)
        elif total > most_bytes and is_idle:
            storage.drop_cached(copy.folder)
            total -= copy.size


def _stored(session: Session) -> set[str]:
    return set(session.scalars(union(*(select(table.folder) for table in (Dataset, Model, StartingPoint)))))


def _in_use(session: Session) -> set[str]:
    of_runs = (
        select(Dataset.folder).join(Run),
        select(Model.folder).join(RunSource).join(Run),
        select(StartingPoint.folder).join(RunSource).join(Run),
    )
    return set(session.scalars(union(*(query.where(Run.status == "running") for query in of_runs))))
