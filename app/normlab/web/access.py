"""Who may ask: the holder of the token and, unless NORMLAB_TOKEN is set, the user who started the service."""

import hmac
import re
from collections.abc import Callable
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
from normlab.web.proxy import is_relayed, path_prefix, route_path

OPEN_PATHS = frozenset({"/healthz", "/login", "/login.css", "/logout"})
READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})

SEND_THE_TOKEN = "Send the service's NORMLAB_TOKEN in the header `Authorization: Bearer <token>`."
ONLY_THE_OWNER = (
    "Only the user who started this service gets in without a token. "
    "Send the one from normlab.token in its data folder as `Authorization: Bearer <token>`."
)


def login_cookie(request: Request) -> str:
    """The cookie's name. A browser shares cookies within a host, so it names the port and the prefix."""
    port = _host_and_port(request)[1]
    return re.sub(r"\W", "_", f"normlab_login{f'_{port}' if port else ''}{path_prefix()}")


def claimed_login(request: Request) -> str | None:
    """The digest of the request's cookie, whether or not that login still holds."""
    secret = request.cookies.get(login_cookie(request))
    return None if secret is None else logins.digest_of(secret, request.app.state.token)


def login_of(request: Request) -> str | None:
    """The digest of the login that let this request in, unless it came with the token or needed none."""
    return getattr(request.state, "login", None)


def needs_no_login(request: Request) -> bool:
    return getattr(request.state, "is_owner", False)


def is_the_token(request: Request, given: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), request.app.state.token.encode())


class AccessControl:
    def __init__(self, app: ASGIApp, is_owner: Callable[[Scope], bool]) -> None:
        self._app = app
        self._is_owner = is_owner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            refusal = await self._refuse(Request(scope)) if scope["type"] == "http" else None
        except OUTAGES as error:
            refusal = outage_response(error)
        await (refusal or self._app)(scope, receive, send)

    async def _refuse(self, request: Request) -> Response | None:
        if request.method not in READING_METHODS and _comes_from_another_site(request):
            return problem_response(Forbidden("A page from another origin may not change anything here."))
        token_is_set = request.app.state.service.settings.token is not None
        if not token_is_set:
            # A foreign name that resolves to this machine is how a web page reaches a local service.
            if not is_loopback(_host_and_port(request)[0]):
                return problem_response(
                    Forbidden("Use localhost, or set NORMLAB_TOKEN to serve under other names.")
                )
            # A proxy's connection may be the owner's, but what it carries is anybody's.
            request.state.is_owner = not is_relayed(request.scope) and self._is_owner(request.scope)
        path = route_path(request.scope)
        if needs_no_login(request) or path in OPEN_PATHS or await _has_credentials(request):
            return None
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            query = request.scope["query_string"].decode("latin-1")
            here = f"{quote(path)}?{query}" if query else quote(path)
            return RedirectResponse(f"/login?{urlencode({'next': here})}", 303)
        message = SEND_THE_TOKEN if token_is_set else ONLY_THE_OWNER
        return problem_response(Unauthorized(message), {"WWW-Authenticate": "Bearer"})


async def _has_credentials(request: Request) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return is_the_token(request, credentials)
    login = claimed_login(request)
    if login is None:
        return False
    holds = await run_in_threadpool(_is_logged_in, request.app.state.service.database, login)
    request.state.login = login if holds else None
    return holds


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
