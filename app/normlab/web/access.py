"""Who may ask: the holder of the token or, where there is none, programs on this machine."""

import hashlib
import hmac
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from normlab.errors import Forbidden, Unauthorized
from normlab.loopback import is_loopback
from normlab.web.problems import problem_response

LOGIN_COOKIE = "normlab_login"
OPEN_PATHS = frozenset({"/healthz", "/login", "/login.css"})
READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


def login_proof(token: str) -> str:
    """The login cookie's value. It is not the token, and a new token voids it."""
    return hmac.new(token.encode(), b"normlab dashboard login", hashlib.sha256).hexdigest()


def is_same_secret(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class AccessControl:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refuse(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refuse(self, request: Request) -> Response | None:
        if request.method not in READING_METHODS and _comes_from_another_site(request):
            return problem_response(Forbidden("A page from another origin may not change anything here."))
        if self._token is None:
            # A foreign name that resolves to this machine is how a web page reaches a local service.
            if is_loopback(_host_name(request)):
                return None
            return problem_response(
                Forbidden("Use localhost, or set NORMLAB_TOKEN to serve under other names.")
            )
        if request.scope["path"] in OPEN_PATHS or _knows(request, self._token):
            return None
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            here = "?".join(
                filter(None, [request.scope["path"], request.scope["query_string"].decode("latin-1")])
            )
            return RedirectResponse(f"/login?{urlencode({'next': here})}", 303)
        message = "Send the service's NORMLAB_TOKEN in the header `Authorization: Bearer <token>`."
        return problem_response(Unauthorized(message), {"WWW-Authenticate": "Bearer"})


def _knows(request: Request, token: str) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return is_same_secret(credentials.strip(), token)
    return is_same_secret(request.cookies.get(LOGIN_COOKIE, ""), login_proof(token))


def _host_name(request: Request) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    return ""


def _comes_from_another_site(request: Request) -> bool:
    """Browsers say so themselves, which also holds behind a proxy. Older ones only name their origin."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
