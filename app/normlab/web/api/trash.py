"""Routes for what has been deleted, and can still be restored."""

from fastapi import APIRouter
from sqlalchemy import select

from normlab.errors import Conflict, NotFound
from normlab.schema.team import TrashEntry, TrashPage
from normlab.service import trash
from normlab.service.store import tables
from normlab.service.store.paging import PageRequest, SortKey, read_page
from normlab.web.concurrency import limited
from normlab.web.dependencies import CurrentService, Limit, PageToken, Reading, RowId
from normlab.web.problems import problems

router = APIRouter(prefix="/trash", tags=["Trash"], responses=problems(NotFound, Conflict))


@router.get("")
def list_trash(
    session: Reading, owner: str | None = None, limit: Limit = 100, page_token: PageToken = None
) -> TrashPage:
    """The latest deletion first."""
    query = select(tables.TrashEntry).filter_by(**({"owner": owner.lower()} if owner else {}))
    keys, page = {"id": SortKey(tables.TrashEntry.id, int)}, PageRequest(limit=limit, token=page_token)
    rows, next_token = read_page(session, query, keys, page)
    return TrashPage(items=[TrashEntry.model_validate(row[0]) for row in rows], next_page_token=next_token)


@router.post("/{entry_id}/restore", dependencies=[limited("storing")])
def restore_from_trash(entry_id: RowId, service: CurrentService) -> TrashEntry:
    """It comes back under its id or name. Runs that had not finished are paused."""
    return trash.restore(service, entry_id)


@router.delete("/{entry_id}", status_code=204, dependencies=[limited("storing")])
def purge_from_trash(entry_id: RowId, service: CurrentService) -> None:
    """Delete it for good, with its files."""
    trash.purge(service, entry_id)


@router.delete("", status_code=204, dependencies=[limited("storing")])
def empty_trash(service: CurrentService, owner: str | None = None) -> None:
    """A member's own entries, and for an administrator everyone's or `owner`'s."""
    trash.empty(service, owner)
