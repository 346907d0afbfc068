"""What a person has stored, and the limit on that."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from normlab.errors import TooLarge
from normlab.service.context import Service
from normlab.service.store.database import including_trash
from normlab.service.store.tables import (
    Checkpoint,
    Code,
    Dataset,
    Model,
    Output,
    Prediction,
    ResumeState,
    Run,
    User,
)
from normlab.text import show_bytes


def stored_bytes(session: Session, owner: str) -> int:
    """Of their files, also in the trash. Rows in the database do not count."""
    with including_trash(session):
        return _stored_bytes(session, owner)


def _stored_bytes(session: Session, owner: str) -> int:
    uploads = (
        select(func.sum(Dataset.size)).filter_by(owner=owner),
        select(func.sum(Model.size)).filter_by(owner=owner),
        select(func.sum(Code.size)).filter_by(owner=owner),
        select(func.sum(Output.size)).join(Run).where(Run.owner == owner),
        select(func.sum(Prediction.input_bytes)).filter_by(owner=owner, finished_at=None),
    )
    folders = {  # Two checkpoints may share one.
        folder: sum(file.size for file in files)
        for table in (Checkpoint, ResumeState)
        for folder, files in session.execute(
            select(table.folder, table.files).join(Run).where(Run.owner == owner)
        )
    }
    results = session.scalars(select(Prediction.result).filter_by(owner=owner))
    return (
        sum(int(session.scalar(query) or 0) for query in uploads)
        + sum(folders.values())
        + sum(file.size for file in results if file)
    )


def require_room(service: Service, size: int = 1) -> None:
    """For something new of the caller's. What is queued already goes on, and may pass the limit."""
    name = service.caller.name
    with service.database.reading() as session:
        limit = session.scalar(select(User.max_stored_bytes).filter_by(name=name))
        if limit is None or (used := stored_bytes(session, name)) + size <= limit:
            return
    more = f", and this needs {show_bytes(size)} more" if size > 1 else ""
    raise TooLarge(
        f"{name} has stored {show_bytes(used)} of the {show_bytes(limit)} allowed{more}. "
        "Delete something and run `normlab trash empty`, or ask an administrator for more."
    )
