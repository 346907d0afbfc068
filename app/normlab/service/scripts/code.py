"""Snapshots of users' folders. Each is stored once, and kept for as long as a run names it."""

import uuid
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from sqlalchemy import delete, exists, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.errors import Invalid
from normlab.schema.scripts import check_code_size
from normlab.service import quotas
from normlab.service.context import Service
from normlab.service.deleting import delete_with_files
from normlab.service.store import discards
from normlab.service.store.columns import now
from normlab.service.store.files import describe_files
from normlab.service.store.tables import Code, Script

FILE_NAME = "code.zip"
UNUSED_SECONDS = 24 * 3600


def add(service: Service, upload: Path) -> Code:
    """`upload` is a folder that holds only `FILE_NAME`. Sending it again repairs a copy that was lost."""
    _check_archive(upload / FILE_NAME)
    (file,) = describe_files(upload)
    with service.database.writing() as session:
        known: Code | None = session.scalar(
            update(Code).filter_by(hash=file.sha256).values(sent_at=now()).returning(Code)
        )
    if known is not None:
        if not service.storage.has_whole(known.folder, file):
            service.storage.put(upload, known.folder)
        return known

    quotas.require_room(service, file.size)
    code = Code(
        hash=file.sha256, size=file.size, folder=f"code/{uuid.uuid4().hex}", owner=service.caller.name
    )
    discards.put_provisionally(service.database, service.storage, upload, code.folder)
    with suppress(IntegrityError), service.database.writing() as session:  # It was sent twice at once.
        discards.keep(session, code.folder)
        session.add(code)
    return code


def remove_unused(service: Service) -> None:
    is_unused = (Code.sent_at < now(-UNUSED_SECONDS)) & ~exists().where(Script.code_hash == Code.hash)

    def change(session: Session) -> Sequence[str]:
        return session.scalars(delete(Code).where(is_unused).returning(Code.folder)).all()

    with service.database.reading() as session:
        if session.scalar(select(Code.hash).where(is_unused).limit(1)) is None:
            return
    with suppress(IntegrityError):  # A run has just named it.
        delete_with_files(service, change)


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check_code_size({entry.filename: entry.file_size for entry in archive.infolist()})
            for name in archive.namelist():
                if name.startswith("/") or ".." in PurePosixPath(name).parts:
                    raise Invalid.at("body", f"The zip's entry {name[:200]!r} lies outside its folder.")
            if damaged := archive.testzip():
                raise Invalid.at("body", f"The zip's entry {damaged[:200]!r} is damaged.")
    except (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, ValueError, EOFError) as error:
        raise Invalid.at("body", f"The code must be a zip without a password ({error}).") from None
