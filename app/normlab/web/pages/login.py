"""Logging in with a token, and out again."""

import re
import secrets
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from normlab.service import accounts
from normlab.service.caller import Caller
from normlab.service.context import Service
from normlab.web.access import claimed_login, is_the_token, login_cookie, needs_no_login
from normlab.web.dependencies import CurrentService
from normlab.web.pages.rendering import render
from normlab.web.proxy import path_prefix

router = APIRouter()

# Browsers read //host and /\host as other sites, and drop tabs and line breaks before they look.
LOCAL_PATH = re.compile(r"/(?!/)[^\\\x00-\x20]*")

Destination = Annotated[str, Query(alias="next")]


@dataclass(frozen=True)
class LoginPage:
    refused: bool
    token_is_set: bool


@router.get("/login")
def show_login(
    request: Request, service: CurrentService, token: str | None = None, destination: Destination = "/"
) -> Response:
    """With `token`, it is the link that `normlab serve` prints."""
    if needs_no_login(request):
        return _go_to(destination)
    # Not with an account's token, or a colleague's link could log the reader in as that colleague.
    if token is not None and is_the_token(request, token):
        return log_in(request, service, token, destination)
    return _form(request, service, refused=token is not None)


@router.post("/login")
def log_in(
    request: Request,
    service: CurrentService,
    token: Annotated[str, Form()] = "",
    destination: Destination = "/",
) -> Response:
    caller = Caller() if is_the_token(request, token) else accounts.caller_with_token(service, token.strip())
    if caller is None:
        return _form(request, service, refused=True)
    response, secret = _go_to(destination), secrets.token_urlsafe(32)
    digest = accounts.login_digest(secret, request.app.state.token)
    service.database.write_even_if_full(lambda session: accounts.begin_login(session, digest, caller))
    response.set_cookie(login_cookie(request), secret, accounts.LOGIN_SECONDS, **_cookie_flags(request))
    return response


@router.post("/logout")
def log_out(request: Request, service: CurrentService) -> Response:
    if login := claimed_login(request):
        service.database.write_even_if_full(lambda session: accounts.end_login(session, login))
    response = _go_to("/login")
    response.delete_cookie(login_cookie(request), **_cookie_flags(request))
    return response


def _form(request: Request, service: Service, *, refused: bool) -> Response:
    page = LoginPage(refused, token_is_set=service.settings.token is not None)
    return render(request, "login.html", page, status=403 if refused else 200)


def _go_to(path: str) -> Response:
    return RedirectResponse(path if LOCAL_PATH.fullmatch(path) else "/", 303)


def _cookie_flags(request: Request) -> dict[str, Any]:
    # Behind a proxy that ends TLS, only the browser's Origin says that the page came over https.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    return {"path": f"{path_prefix()}/", "httponly": True, "samesite": "lax", "secure": secure}
