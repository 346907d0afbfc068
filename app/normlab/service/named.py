"""What datasets and models share: a name that specs refer to, and contents that never change."""

import difflib
import re
import uuid
from pathlib import Path
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.errors import Conflict, Forbidden, Invalid, NotFound
from normlab.service.caller import Caller
from normlab.service.store import discards
from normlab.service.store.database import Database
from normlab.service.store.files import Storage
from normlab.service.store.paging import Origin
from normlab.service.store.tables import Dataset, Model

NAME = re.compile(r"\w([\w .-]{0,98}\w)?")

Row = TypeVar("Row", Dataset, Model)


def find(session: Session, table: type[Row], name: str) -> Row:
    if NAME.fullmatch(name) and (row := session.get(table, name)):
        return row
    names = {known.casefold(): known for known in session.scalars(select(table.name))}
    near = difflib.get_close_matches(name[:100].casefold(), names, n=1)
    advice = (
        f"Did you mean {names[near[0]]!r}?" if near else f"Add it with `normlab {table.__tablename__} add`."
    )
    raise NotFound(f"There is no {_noun(table)} named {name[:100]!r}. {advice}")


def read_page(
    session: Session, table: type[Row], limit: int, after: str | None, origin: Origin
) -> tuple[list[Row], str | None]:
    """A page in order of name, and the name to pass as `after` for the next."""
    query = origin.narrow(select(table), table).order_by(table.name).limit(limit + 1)
    rows = list(session.scalars(query.where(table.name > after) if after else query))
    return rows[:limit], rows[limit - 1].name if len(rows) > limit else None


def is_taken(database: Database, table: type[Row], name: str) -> bool:
    """The name of one that is damaged is free for its repair."""
    with database.reading() as session:
        return session.scalar(select(table.name).filter_by(name=name, damaged=False)) is not None


def require_free(database: Database, table: type[Row], name: str) -> None:
    if not NAME.fullmatch(name):
        raise Invalid.at(
            "name", "Use up to 100 letters, digits and underscores, with spaces, dots or dashes between them."
        )
    if is_taken(database, table, name):
        raise _taken(table, name)


def store(database: Database, storage: Storage, caller: Caller, row: Row, files: Path) -> Row:
    """Moves the files into storage, and returns the row as it was stored."""
    table, name, row.owner = type(row), row.name, caller.name
    row.folder = folder = f"{table.__tablename__}/{uuid.uuid4().hex}"
    discards.put_provisionally(database, storage, files, folder)
    try:
        with database.writing() as session:
            if earlier := session.get(table, name, with_for_update=True):
                _require_repair(earlier, row)
                caller.require_own(earlier, repr(name))
                discards.add(session, [earlier.folder])
                row.damaged, row.owner = False, earlier.owner
                row = session.merge(row)
            session.add(row)
            discards.keep(session, folder)
            session.flush()
            session.refresh(row)
    except (IntegrityError, Conflict, Forbidden) as error:
        discards.remove_early(storage, [folder])
        raise _taken(table, name) if isinstance(error, IntegrityError) else error from None
    return row


def _require_repair(earlier: Row, new: Row) -> None:
    if not earlier.damaged:
        raise _taken(type(new), new.name)
    if earlier.content_hash != new.content_hash:
        raise Conflict(
            f"This is not the data that {new.name!r} had, so it cannot repair it. "
            "Send the same file with the same options, or choose another name."
        )


def _noun(table: type[Row]) -> str:
    return table.__name__.lower()


def _taken(table: type[Row], name: str) -> Conflict:
    return Conflict(
        f"A {_noun(table)} named {name!r} exists, and never changes. Delete it, or choose another name."
    )
