"""The datasets of a service: adding, finding and listing them."""

import hashlib
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from sqlalchemy.orm import Session

from normlab.datasets.child import Job, prepare_in_child
from normlab.datasets.description import PREVIEW_FILE, Dataset, Preview
from normlab.datasets.digits import prepare_digits
from normlab.datasets.format import PreparedDataset, open_dataset, read_manifest
from normlab.datasets.options import DatasetOptions
from normlab.errors import Conflict
from normlab.service import named, quotas
from normlab.service.caller import Caller
from normlab.service.context import Service
from normlab.service.integrity import BUILT_IN, report, whole_folder
from normlab.service.scratch import scratch_folder
from normlab.service.store import tables
from normlab.service.store.database import Database
from normlab.service.store.files import Storage
from normlab.service.store.paging import ANY_ORIGIN, Origin

UPLOAD_FILE = "upload"


def find(session: Session, name: str) -> tables.Dataset:
    return named.find(session, tables.Dataset, name)


def describe(row: tables.Dataset) -> Dataset:
    return Dataset(
        **row.manifest,
        name=row.name,
        options=row.options,
        keeps_upload=_keeps_upload(row.manifest),
        owner=row.owner,
        created_at=row.created_at,
        damaged=row.damaged,
    )


def list_datasets(
    session: Session, limit: int, after: str | None, origin: Origin = ANY_ORIGIN
) -> tuple[list[Dataset], str | None]:
    rows, next_name = named.read_page(session, tables.Dataset, limit, after, origin)
    return [describe(row) for row in rows], next_name


def read_preview(service: Service, row: tables.Dataset) -> Preview:
    file, storage = f"{row.folder}/{PREVIEW_FILE}", service.storage
    try:
        return Preview.model_validate_json(b"".join(storage.read(file, 0, storage.size(file))))
    except (FileNotFoundError, ValidationError):
        raise report(service, row, f"{PREVIEW_FILE} is missing or has changed") from None


def open_stored(service: Service, row: tables.Dataset) -> PreparedDataset:
    return open_dataset(whole_folder(service, row))


def stored_upload(service: Service, name: str) -> Iterable[bytes]:
    with service.database.reading() as session:
        row = find(session, name)
        file, is_kept = f"{row.folder}/{UPLOAD_FILE}", _keeps_upload(row.manifest)
    with suppress(FileNotFoundError):
        if is_kept:
            return service.storage.read(file, 0, service.storage.size(file))
    raise Conflict(f"The file of {name!r} is not stored. Upload it again under a new name.")


def add(service: Service, name: str, upload: Iterable[bytes], options: DatasetOptions) -> Dataset:
    named.require_free(service.database, tables.Dataset, name)
    quotas.require_room(service)
    with scratch_folder(service.settings) as scratch:
        source = scratch / UPLOAD_FILE
        with source.open("w+b") as file:
            file.writelines(upload)
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        job = Job(source=source, folder=scratch / "prepared", options=options, limits=service.settings)
        prepare_in_child(job)
        if _keeps_upload(read_manifest(job.folder).model_dump()):
            source.rename(job.folder / UPLOAD_FILE)
        quotas.require_room(service, _size_of(job.folder))
        return _store(service.database, service.storage, service.caller, name, job.folder, options, sha256)


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _keeps_upload(manifest: dict[str, Any]) -> bool:
    """Only tables: images and arrays are large, and leave little to decide."""
    return bool(
        manifest["format_version"] >= 3 and manifest["kind"] in ("table", "series") and manifest["label"]
    )


def install_builtin(database: Database, storage: Storage) -> None:
    if not named.is_taken(database, tables.Dataset, BUILT_IN):
        with tempfile.TemporaryDirectory() as scratch, suppress(Conflict):
            prepare_digits(folder := Path(scratch, BUILT_IN))
            _store(database, storage, Caller(), BUILT_IN, folder, DatasetOptions())


def _store(
    database: Database,
    storage: Storage,
    caller: Caller,
    name: str,
    prepared: Path,
    options: DatasetOptions,
    upload_sha256: str | None = None,
) -> Dataset:
    manifest = read_manifest(prepared)
    row = tables.Dataset(
        name=name,
        size=_size_of(prepared),
        content_hash=manifest.content_hash,
        manifest=manifest.model_dump(mode="json") | {"upload_sha256": upload_sha256},
        options=options.model_dump(mode="json", exclude_defaults=True),
    )
    return describe(named.store(database, storage, caller, row, prepared))
