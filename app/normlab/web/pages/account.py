"""A person's own tokens and, for an administrator, the accounts and the audit log."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from normlab.schema.answers import Page
from normlab.schema.team import AuditLog, User
from normlab.service import accounts
from normlab.service.store.tables import Token
from normlab.web.api.team import list_users, read_audit_log
from normlab.web.dependencies import CurrentService, Reading
from normlab.web.pages.lists import PAGE_SIZE
from normlab.web.pages.rendering import render

router = APIRouter()


@dataclass(frozen=True)
class AccountPage:
    tokens: Sequence[Token]
    users: list[User]
    audit: AuditLog


@router.get("/account")
def show_account(
    request: Request, session: Reading, service: CurrentService, page_token: str | None = None
) -> Response:
    is_admin = service.caller.role == "admin"
    page = AccountPage(
        tokens=accounts.list_tokens(session, service.caller, None),
        users=list_users(session).items if is_admin else [],
        audit=read_audit_log(session, None, PAGE_SIZE, page_token) if is_admin else Page(items=[]),
    )
    return render(request, "account.html", page)
