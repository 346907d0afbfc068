"""Who is asking: an account, by its token, its login or a trusted proxy's word; or the administrator."""

import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import quote, urlencode, urlsplit

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from normlab.errors import CannotStart, Forbidden, Unauthorized
from normlab.loopback import is_loopback
from normlab.schema.tags import user_name
from normlab.service import accounts
from normlab.service.caller import Caller
from normlab.service.context import Service
from normlab.service.store.database import OUTAGES
from normlab.settings import Settings
from normlab.web.problems import outage_response, problem_response
from normlab.web.proxy import is_relayed, path_prefix, route_path

OPEN_PATHS = frozenset({"/healthz", "/login", "/login.css", "/logout"})
READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))

SEND_THE_TOKEN = "Send your token, or the service's NORMLAB_TOKEN, as `Authorization: Bearer <token>`."
ONLY_THE_OWNER = (
    "Only the user who started this service gets in without a token. "
    "Send your own, or the one from normlab.token in its data folder, as `Authorization: Bearer <token>`."
)


def caller_of(request: Request) -> Caller | None:
    """None on an open path, where nobody is asked who they are."""
    return getattr(request.state, "caller", None)


def login_cookie(request: Request) -> str:
    """The cookie's name. A browser shares cookies within a host, so it names the port and the prefix."""
    port = _host_and_port(request)[1]
    return re.sub(r"\W", "_", f"normlab_login{f'_{port}' if port else ''}{path_prefix()}")


def claimed_login(request: Request) -> str | None:
    """The digest of the request's cookie, whether or not that login still holds."""
    secret = request.cookies.get(login_cookie(request))
    return None if secret is None else accounts.login_digest(secret, request.app.state.token)


def needs_no_login(request: Request) -> bool:
    return getattr(request.state, "is_owner", False)


def is_the_token(request: Request, given: str) -> bool:
    """The service's own, which is the administrator's."""
    return _is_same(given, request.app.state.token)


def check_proxy(settings: Settings) -> None:
    if settings.proxy_user_header is None:
        return
    if settings.token is None or not (networks := settings.proxy_networks):
        raise CannotStart("NORMLAB_PROXY_USER_HEADER needs NORMLAB_PROXY_ADDRESSES and NORMLAB_TOKEN.")
    is_local = any(each.is_loopback or any(host in each for host in LOOPBACK) for each in networks)
    if is_local and settings.proxy_secret is None:
        raise CannotStart(
            "Every user of this machine can connect from loopback, as the proxy does. "
            "Set NORMLAB_PROXY_SECRET, and have the proxy send it in X-Proxy-Secret."
        )


class AccessControl:
    def __init__(self, app: ASGIApp, is_owner: Callable[[Scope], bool]) -> None:
        self._app = app
        self._is_owner = is_owner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            refusal = await self._refuse(Request(scope)) if scope["type"] == "http" else None
        except Forbidden as error:
            refusal = problem_response(error)
        except OUTAGES as error:
            refusal = outage_response(error)
        await (refusal or self._app)(scope, receive, send)

    async def _refuse(self, request: Request) -> Response | None:
        if request.method not in READING_METHODS and _comes_from_another_site(request):
            raise Forbidden("A page from another origin may not change anything here.")
        token_is_set = request.app.state.service.settings.token is not None
        if not token_is_set:
            # A foreign name that resolves to this machine is how a web page reaches a local service.
            if not is_loopback(_host_and_port(request)[0]):
                raise Forbidden("Use localhost, or set NORMLAB_TOKEN to serve under other names.")
            # A proxy's connection may be the owner's, but what it carries is anybody's.
            request.state.is_owner = not is_relayed(request.scope) and self._is_owner(request.scope)
        if (path := route_path(request.scope)) in OPEN_PATHS:
            return None
        request.state.caller = await _identify(request)
        if request.state.caller is not None:
            _confine_script(request.state.caller, request.method, path)
            return None
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            query = request.scope["query_string"].decode("latin-1")
            here = f"{quote(path)}?{query}" if query else quote(path)
            return RedirectResponse(f"/login?{urlencode({'next': here})}", 303)
        message = SEND_THE_TOKEN if token_is_set else ONLY_THE_OWNER
        return problem_response(Unauthorized(message), {"WWW-Authenticate": "Bearer"})


def _confine_script(caller: Caller, method: str, path: str) -> None:
    """Streams are left out, since they would outlast its token. `reports.find` checks whose key it names."""
    if caller.attempt is None:
        return
    run_id = caller.attempt[0]
    allowed = (
        rf"(GET|HEAD) /api/v1/runs/{run_id}(/(?!events)[^/].*)?"
        r"|POST /api/v1/tracking/[^/]+/events|PUT /api/v1/tracking/[^/]+/checkpoints/[^/]+"
    )
    if not re.fullmatch(allowed, f"{method} {path}"):
        raise Forbidden(f"A script's token can only read its own run, {run_id}, and report to it.")


async def _identify(request: Request) -> Caller | None:
    service: Service = request.app.state.service
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    token = credentials.strip() if scheme.lower() == "bearer" else None
    if token and is_the_token(request, token):
        return Caller()
    if token and token.startswith(accounts.TOKEN_PREFIX):  # A revoked one must not count as anybody else.
        return await run_in_threadpool(accounts.caller_with_token, service, token)
    if name := _named_by_proxy(request, service.settings):
        return await run_in_threadpool(accounts.caller_from_proxy, service, name)
    login = claimed_login(request) if token is None else None
    if login and (caller := await run_in_threadpool(accounts.caller_with_login, service, login)):
        return caller
    return Caller() if needs_no_login(request) else None


def _named_by_proxy(request: Request, settings: Settings) -> str | None:
    header, secret = settings.proxy_user_header, settings.proxy_secret
    if header is None or request.client is None or not request.headers.get(header):
        return None
    if not any(ip_address(request.client.host) in network for network in settings.proxy_networks):
        return None
    if secret and not _is_same(request.headers.get("x-proxy-secret", ""), secret.get_secret_value()):
        return None
    try:
        # If the proxy has added its header to the sender's own, the two make no name.
        return user_name(",".join(request.headers.getlist(header)))
    except ValueError as error:
        raise Forbidden(f"The name in {header} {error}.") from None


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), secret.encode())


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
