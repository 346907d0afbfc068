"""Logging in with the service's token, and out again."""

import re
import secrets
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from normlab.service.store import logins
from normlab.web.access import is_same_secret, login_cookie, login_of
from normlab.web.dependencies import CurrentService
from normlab.web.pages.rendering import render

router = APIRouter()

# Browsers read //host and /\host as other sites, and drop tabs and line breaks before they look.
LOCAL_PATH = re.compile(r"/(?!/)[^\\\x00-\x20]*")

Destination = Annotated[str, Query(alias="next")]


@dataclass(frozen=True)
class LoginPage:
    refused: bool


@router.get("/login")
def show_login(request: Request, service: CurrentService, destination: Destination = "/") -> Response:
    if service.settings.token is None:
        return _go_to(destination)
    return render(request, "login.html", LoginPage(refused=False))


@router.post("/login")
def log_in(
    request: Request,
    service: CurrentService,
    token: Annotated[str, Form()] = "",
    destination: Destination = "/",
) -> Response:
    response = _go_to(destination)
    if service.settings.token is None:
        return response
    expected = service.settings.token.get_secret_value()
    if not is_same_secret(token.strip(), expected):
        return render(request, "login.html", LoginPage(refused=True), status=403)
    secret = secrets.token_urlsafe(32)
    digest = logins.digest_of(secret, expected)
    service.database.write_even_if_full(lambda session: logins.begin(session, digest))
    response.set_cookie(login_cookie(request), secret, logins.LOGIN_SECONDS, **_cookie_flags(request))
    return response


@router.post("/logout")
def log_out(request: Request, service: CurrentService) -> Response:
    if login := login_of(request):
        service.database.write_even_if_full(lambda session: logins.end(session, login))
    response = _go_to("/login")
    response.delete_cookie(login_cookie(request), **_cookie_flags(request))
    return response


def _go_to(path: str) -> Response:
    return RedirectResponse(path if LOCAL_PATH.fullmatch(path) else "/", 303)


def _cookie_flags(request: Request) -> dict[str, Any]:
    # Behind a proxy that ends TLS, only the browser's Origin says that the page came over https.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    return {"httponly": True, "samesite": "lax", "secure": secure}
