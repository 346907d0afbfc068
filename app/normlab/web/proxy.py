"""Serving behind a reverse proxy, which says in headers under what address the reader sees the service."""

import re
from contextvars import ContextVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normlab.errors import Invalid
from normlab.web.problems import problem_response

# Nothing that would need escaping in an address, and nothing that a browser reads as another site.
PLAIN_PATH = re.compile(r"(/[\w~@-][\w.~@-]*)*", re.ASCII)

_prefix: ContextVar[str] = ContextVar("prefix", default="")


def path_prefix() -> str:
    """What goes before each address in the current request's answer, such as "/normlab". Usually empty."""
    return _prefix.get()


def route_path(scope: Scope) -> str:
    """The request's path without the prefix."""
    path: str = scope["path"]
    return path.removeprefix(path_prefix())


def is_relayed(scope: Scope) -> bool:
    """Whether a proxy shows that it sent this request. Left to its defaults, nginx shows only by HTTP/1.0."""
    return scope["http_version"] == "1.0" or any(
        name in ("forwarded", "via", "x-real-ip") or name.startswith("x-forwarded-")
        for name in Headers(scope=scope)
    )


class ForwardedAddress:
    """Puts back the scheme and the path prefix that a proxy took off.

    Anyone may send these headers, since they only shape the addresses in the sender's own answer.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        headers = Headers(scope=scope)
        prefix = headers.get("x-forwarded-prefix", "").rstrip("/")
        if not PLAIN_PATH.fullmatch(prefix):
            refusal = Invalid.at("X-Forwarded-Prefix", "must be a plain path, such as /normlab")
            return await problem_response(refusal)(scope, receive, send)
        _prefix.set(prefix)
        scope.update(root_path=prefix, path=prefix + scope["path"])
        if headers.get("x-forwarded-proto") == "https":
            scope["scheme"] = "https"

        async def send_with_prefix(message: Message) -> None:
            if message["type"] == "http.response.start":
                answer = MutableHeaders(scope=message)
                if answer.get("location", "").startswith("/"):
                    answer["location"] = prefix + answer["location"]
            await send(message)

        return await self._app(scope, receive, send_with_prefix)
