"""Routes for accounts, their tokens and the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import select

from normlab.errors import Conflict, NotFound
from normlab.schema.answers import Page
from normlab.schema.team import (
    AddedToken,
    AddedUser,
    AuditEntry,
    AuditLog,
    NewToken,
    NewUser,
    Token,
    User,
    UserChanges,
)
from normlab.service import accounts
from normlab.service.store import tables
from normlab.service.store.paging import PageRequest, SortKey, read_page
from normlab.web.api.openapi import json_request
from normlab.web.dependencies import CurrentService, Limit, PageToken, Reading, RowId, json_body
from normlab.web.problems import problems

router = APIRouter(tags=["Accounts"], responses=problems(NotFound, Conflict))


@router.get("/me")
def get_me(session: Reading, service: CurrentService) -> User:
    """Whom the service takes the caller for."""
    return accounts.describe(session, session.get_one(tables.User, service.caller.name))


@router.post("/users", status_code=201, openapi_extra=json_request(NewUser, name="alice", role="member"))
def add_user(body: Annotated[NewUser, json_body(NewUser)], service: CurrentService) -> AddedUser:
    """The answer has their first token, which is never shown again."""
    return accounts.add_user(service, body)


@router.get("/users")
def list_users(session: Reading) -> Page[User]:
    return Page(items=[accounts.describe(session, row) for row in accounts.list_users(session)])


@router.patch("/users/{name}", openapi_extra=json_request(UserChanges, role="viewer"))
def update_user(
    name: str, body: Annotated[UserChanges, json_body(UserChanges)], service: CurrentService
) -> User:
    return accounts.change_user(service, name, body)


@router.delete("/users/{name}", status_code=204)
def remove_user(name: str, service: CurrentService) -> None:
    """Their tokens, logins and streams end. What they own stays, under their name."""
    accounts.remove_user(service, name)


@router.post("/tokens", status_code=201, openapi_extra=json_request(NewToken, name="laptop"))
def add_token(body: Annotated[NewToken, json_body(NewToken)], service: CurrentService) -> AddedToken:
    """The answer has the token, which is never shown again."""
    return accounts.add_token(service, body)


@router.get("/tokens")
def list_tokens(
    session: Reading,
    service: CurrentService,
    user: Annotated[str | None, Query(description="For an administrator: somebody else's.")] = None,
) -> Page[Token]:
    return Page(
        items=[Token.model_validate(row) for row in accounts.list_tokens(session, service.caller, user)]
    )


@router.delete("/tokens/{token_id}", status_code=204)
def revoke_token(token_id: RowId, service: CurrentService) -> None:
    """The logins and streams that it began end too."""
    accounts.revoke_token(service, token_id)


@router.get("/audit")
def read_audit_log(
    session: Reading, user: str | None = None, limit: Limit = 100, page_token: PageToken = None
) -> AuditLog:
    """Who deleted, cancelled, published or granted what, the newest first."""
    query = select(tables.AuditEntry).filter_by(**({"user": user.lower()} if user else {}))
    keys, page = {"id": SortKey(tables.AuditEntry.id, int)}, PageRequest(limit=limit, token=page_token)
    rows, next_token = read_page(session, query, keys, page)
    return Page(items=[AuditEntry.model_validate(row[0]) for row in rows], next_page_token=next_token)
