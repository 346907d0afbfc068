"""Who may ask: the holder of the token or, where there is none, programs on this machine."""

import hmac
from contextlib import suppress
from urllib.parse import quote, urlencode, urlsplit

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from normlab.errors import Forbidden, Unauthorized
from normlab.loopback import is_loopback
from normlab.service.store import logins
from normlab.service.store.database import OUTAGES, Database
from normlab.web.problems import outage_response, problem_response

OPEN_PATHS = frozenset({"/healthz", "/login", "/login.css"})
READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


def login_cookie(request: Request) -> str:
    """The cookie's name. A browser shares cookies among the ports of a host, so it names the port."""
    port = _host_and_port(request)[1]
    return f"normlab_login_{port}" if port else "normlab_login"


def login_of(request: Request) -> str | None:
    """The digest of the login that let this request in, unless it came with the token or needed none."""
    return getattr(request.state, "login", None)


def is_same_secret(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class AccessControl:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            refusal = await self._refuse(Request(scope)) if scope["type"] == "http" else None
        except OUTAGES as error:
            refusal = outage_response(error)
        await (refusal or self._app)(scope, receive, send)

    async def _refuse(self, request: Request) -> Response | None:
        if request.method not in READING_METHODS and _comes_from_another_site(request):
            return problem_response(Forbidden("A page from another origin may not change anything here."))
        if self._token is None:
            # A foreign name that resolves to this machine is how a web page reaches a local service.
            if is_loopback(_host_and_port(request)[0]):
                return None
            return problem_response(
                Forbidden("Use localhost, or set NORMLAB_TOKEN to serve under other names.")
            )
        if request.scope["path"] in OPEN_PATHS or await self._admits(request, self._token):
            return None
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            path, query = quote(request.scope["path"]), request.scope["query_string"].decode("latin-1")
            here = f"{path}?{query}" if query else path
            return RedirectResponse(f"/login?{urlencode({'next': here})}", 303)
        message = "Send the service's NORMLAB_TOKEN in the header `Authorization: Bearer <token>`."
        return problem_response(Unauthorized(message), {"WWW-Authenticate": "Bearer"})

    async def _admits(self, request: Request, token: str) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return is_same_secret(credentials.strip(), token)
        if (secret := request.cookies.get(login_cookie(request))) is None:
            return False
        request.state.login = logins.digest_of(secret, token)
        return await run_in_threadpool(_is_logged_in, request.app.state.service.database, request.state.login)


def _is_logged_in(database: Database, digest: str) -> bool:
    with database.reading() as session:
        return digest in logins.valid_among(session, [digest])


def _host_and_port(request: Request) -> tuple[str, int | None]:
    with suppress(ValueError):
        address = urlsplit(f"//{request.headers.get('host', '')}")
        return address.hostname or "", address.port
    return "", None


def _comes_from_another_site(request: Request) -> bool:
    """Browsers say so themselves, which also holds behind a proxy. Older ones only name their origin."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
