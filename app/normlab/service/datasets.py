"""The datasets of a service: adding, finding, listing and deleting them."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError
from sqlalchemy.orm import Session

from normlab.datasets.child import Job, prepare_in_child
from normlab.datasets.description import PREVIEW_FILE, Dataset, Preview
from normlab.datasets.digits import prepare_digits
from normlab.datasets.format import read_manifest
from normlab.datasets.options import DatasetOptions
from normlab.errors import Conflict
from normlab.service import named
from normlab.service.context import Service
from normlab.service.integrity import BUILT_IN, report
from normlab.service.scratch import scratch_folder
from normlab.service.store import tables
from normlab.service.store.database import Database
from normlab.service.store.files import Storage


def find(session: Session, name: str) -> tables.Dataset:
    return named.find(session, tables.Dataset, name)


def describe(row: tables.Dataset) -> Dataset:
    return Dataset(
        **row.manifest, name=row.name, options=row.options, created_at=row.created_at, damaged=row.damaged
    )


def list_datasets(session: Session, limit: int, after: str | None) -> tuple[list[Dataset], str | None]:
    rows, next_name = named.read_page(session, tables.Dataset, limit, after)
    return [describe(row) for row in rows], next_name


def read_preview(service: Service, row: tables.Dataset) -> Preview:
    file, storage = f"{row.folder}/{PREVIEW_FILE}", service.storage
    try:
        return Preview.model_validate_json(b"".join(storage.read(file, 0, storage.size(file))))
    except (FileNotFoundError, ValidationError):
        raise report(service, row, f"{PREVIEW_FILE} is missing or has changed") from None


def add(service: Service, name: str, upload: BinaryIO, options: DatasetOptions) -> Dataset:
    named.require_free(service.database, tables.Dataset, name)
    with scratch_folder(service.settings) as scratch:
        source = scratch / "upload"
        with source.open("wb") as file:
            shutil.copyfileobj(upload, file)
        job = Job(source=source, folder=scratch / "prepared", options=options, limits=service.settings)
        prepare_in_child(job)
        return _store(service.database, service.storage, name, job.folder, options)


def install_builtin(database: Database, storage: Storage) -> None:
    if not named.is_taken(database, tables.Dataset, BUILT_IN):
        with tempfile.TemporaryDirectory() as scratch, suppress(Conflict):
            prepare_digits(folder := Path(scratch, BUILT_IN))
            _store(database, storage, BUILT_IN, folder, DatasetOptions())


def delete(service: Service, name: str) -> None:
    if name == BUILT_IN:
        raise Conflict(f"{name!r} is built in, and cannot be deleted.")
    named.delete(service, tables.Dataset, name, tables.Run.dataset == name)


def _store(
    database: Database, storage: Storage, name: str, prepared: Path, options: DatasetOptions
) -> Dataset:
    manifest = read_manifest(prepared)
    row = tables.Dataset(
        name=name,
        content_hash=manifest.content_hash,
        manifest=manifest.model_dump(mode="json"),
        options=options.model_dump(mode="json", exclude_defaults=True),
    )
    return describe(named.store(database, storage, row, prepared))
