"""What runs start from, on this machine and checked before it is used: datasets, models and checkpoints."""

import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from sqlalchemy import update

from normlab.datasets.format import Manifest
from normlab.datasets.integrity import files_of, find_damage
from normlab.errors import Conflict
from normlab.records import WEIGHTS_FILE
from normlab.service.context import Service
from normlab.service.store.database import OUTAGES
from normlab.service.store.files import sha256_of
from normlab.service.store.tables import Dataset, Model, StartingPoint

BUILT_IN = "digits"

Stored = Dataset | Model | StartingPoint
_Stamps = list[tuple[int, ...] | None]

# A process hashes a folder once, and again only when one of its files has changed.
_verdicts: dict[Path, tuple[_Stamps, str | None]] = {}
_locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


class Damaged(Conflict):
    def __init__(self, row: Stored, damage: str) -> None:
        restore = f"restore {row.folder} from a backup"
        if isinstance(row, StartingPoint):
            what = f"copy of the checkpoint {row.ref} of run {row.run_id}"
            remedy = f"Delete the runs that start from it and submit them again, or {restore}"
        else:
            what = f"{type(row).__name__.lower()} {row.name!r}"
            remedy = f"Upload the same file again under this name, or {restore}"
        if isinstance(row, Dataset) and row.name == BUILT_IN:
            remedy = "Restart the service or run `normlab migrate`, which installs it anew"
        super().__init__(f"The stored {what} is damaged: {damage}. {remedy}.")


def whole_folder(service: Service, row: Stored) -> Path:
    """Raises `Damaged`, unless the damage was only in this machine's cached copy, which is fetched anew."""
    try:
        folder = service.storage.local(row.folder)
        if _damage_in(folder, row) and service.storage.drop_cached(row.folder):
            folder = service.storage.local(row.folder)
    except FileNotFoundError:
        raise report(service, row, "its folder is missing") from None
    require_whole(service, row, folder)
    if not isinstance(row, StartingPoint) and row.damaged:
        _mark(service, row, damaged=False)
    return folder


def require_whole(service: Service, row: Stored, folder: Path) -> None:
    if damage := _damage_in(folder, row):
        raise report(service, row, damage)


def report(service: Service, row: Stored, damage: str) -> Damaged:
    if not isinstance(row, StartingPoint):
        _mark(service, row, damaged=True)
    return Damaged(row, damage)


def _mark(service: Service, row: Dataset | Model, *, damaged: bool) -> None:
    # By its folder, since a repair gives it another. After an outage, the next check marks it.
    with suppress(*OUTAGES), service.database.writing() as session:
        session.execute(update(type(row)).filter_by(folder=row.folder).values(damaged=damaged))


def _damage_in(folder: Path, row: Stored) -> str | None:
    files = files_of(folder) if isinstance(row, Dataset) else [folder / WEIGHTS_FILE]
    with _locks[folder]:  # The runs of a sweep start together.
        stamps = list(map(_stamp, files))
        if folder not in _verdicts or _verdicts[folder][0] != stamps:
            _verdicts[folder] = stamps, _read_for_damage(folder, row)
        return _verdicts[folder][1]


def _read_for_damage(folder: Path, row: Stored) -> str | None:
    if isinstance(row, Dataset):
        return find_damage(folder, Manifest.model_validate(row.manifest))
    if not (weights := folder / WEIGHTS_FILE).is_file():
        return f"{WEIGHTS_FILE} is missing"
    return None if sha256_of(weights) == row.content_hash else "its weights no longer match their checksum"


def _stamp(file: Path) -> tuple[int, ...] | None:
    """Unlike the time of modification, that of change cannot be set back."""
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None
