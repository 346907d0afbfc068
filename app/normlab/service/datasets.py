"""The datasets of a service: adding, finding, listing and deleting them."""

import difflib
import re
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.datasets.child import Job, prepare_in_child
from normlab.datasets.description import PREVIEW_FILE, Dataset, Preview
from normlab.datasets.digits import prepare_digits
from normlab.datasets.format import read_manifest
from normlab.datasets.options import DatasetOptions
from normlab.errors import Conflict, Invalid, NotFound
from normlab.service.context import Service
from normlab.service.scratch import scratch_folder
from normlab.service.store import tables
from normlab.service.store.database import Database
from normlab.service.store.files import Storage

BUILT_IN = "digits"
NAME = re.compile(r"\w([\w .-]{0,98}\w)?")


def find(session: Session, name: str) -> tables.Dataset:
    if NAME.fullmatch(name) and (row := session.get(tables.Dataset, name)):
        return row
    names = {known.casefold(): known for known in session.scalars(select(tables.Dataset.name))}
    near = difflib.get_close_matches(name[:100].casefold(), names, n=1)
    advice = f"Did you mean {names[near[0]]!r}?" if near else "Add it with `normlab datasets add`."
    raise NotFound(f"There is no dataset named {name[:100]!r}. {advice}")


def describe(row: tables.Dataset) -> Dataset:
    return Dataset(**row.manifest, name=row.name, options=row.options, created_at=row.created_at)


def list_datasets(session: Session, limit: int, after: str | None) -> tuple[list[Dataset], str | None]:
    """A page of datasets by name, and the name to pass as `after` for the next."""
    query = select(tables.Dataset).order_by(tables.Dataset.name).limit(limit + 1)
    rows = list(session.scalars(query.where(tables.Dataset.name > after) if after else query))
    return [describe(row) for row in rows[:limit]], rows[limit - 1].name if len(rows) > limit else None


def read_preview(storage: Storage, row: tables.Dataset) -> Preview:
    file = f"{row.folder}/{PREVIEW_FILE}"
    return Preview.model_validate_json(b"".join(storage.read(file, 0, storage.size(file))))


def add(service: Service, name: str, upload: BinaryIO, options: DatasetOptions) -> Dataset:
    if not NAME.fullmatch(name):
        raise Invalid.at(
            "name", "Use up to 100 letters, digits and underscores, with spaces, dots or dashes between them."
        )
    if _exists(service.database, name):
        raise _taken(name)
    with scratch_folder(service.settings) as scratch:
        source = scratch / "upload"
        with source.open("wb") as file:
            shutil.copyfileobj(upload, file)
        job = Job(source=source, folder=scratch / "prepared", options=options, limits=service.settings)
        prepare_in_child(job)
        return _store(service.database, service.storage, name, job.folder, options)


def install_builtin(database: Database, storage: Storage) -> None:
    if not _exists(database, BUILT_IN):
        with tempfile.TemporaryDirectory() as scratch, suppress(Conflict):
            prepare_digits(folder := Path(scratch, BUILT_IN))
            _store(database, storage, BUILT_IN, folder, DatasetOptions())


def delete(service: Service, name: str) -> None:
    if name == BUILT_IN:
        raise Conflict(f"{name!r} is built in, and cannot be deleted.")
    try:
        with service.database.writing() as session:
            row = find(session, name)
            session.delete(row)
    except IntegrityError:  # The foreign key decides, so a run submitted this instant is safe too.
        raise _in_use(service.database, name) from None
    service.storage.remove(row.folder)


def _store(
    database: Database, storage: Storage, name: str, prepared: Path, options: DatasetOptions
) -> Dataset:
    manifest = read_manifest(prepared)
    row = tables.Dataset(
        name=name,
        content_hash=manifest.content_hash,
        manifest=manifest.model_dump(mode="json"),
        options=options.model_dump(mode="json", exclude_defaults=True),
        folder=f"datasets/{uuid.uuid4().hex}",
    )
    folder = row.folder
    try:
        storage.put(prepared, folder)
        with database.writing() as session:
            session.add(row)
            session.flush()
            return describe(row)
    except Exception as error:
        storage.remove(folder)
        if isinstance(error, IntegrityError):
            raise _taken(name) from None
        raise


def _exists(database: Database, name: str) -> bool:
    with database.reading() as session:
        return session.scalar(select(tables.Dataset.name).filter_by(name=name)) is not None


def _taken(name: str) -> Conflict:
    return Conflict(f"A dataset named {name!r} exists, and never changes. Delete it, or choose another name.")


def _in_use(database: Database, name: str) -> Conflict:
    users = select(tables.Run.experiment_id).filter_by(dataset=name).distinct()
    with database.reading() as session:
        ids = list(session.scalars(users.order_by(tables.Run.experiment_id).limit(11)))
    listed = ", ".join(map(str, ids[:10])) + (", …" if ids[10:] else "")
    return Conflict(f"{name!r} is in use. Delete the experiments that train on it first: {listed}.")
