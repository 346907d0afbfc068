"""Caps request bodies. Starlette's own cap answers in plain text, and cannot name the setting."""

import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normlab.limits import Limits, setting_name
from normlab.web.proxy import route_path


class BodyLimit:
    def __init__(self, app: ASGIApp, limits: Limits, by_path: Mapping[str, str]) -> None:
        """`by_path` names the limit of the paths that match each pattern. Any other has a spec's."""
        self._app = app
        self._limits = limits
        self._by_path = by_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        path = route_path(scope)
        matching = (name for pattern, name in self._by_path.items() if re.fullmatch(pattern, path))
        name = next(matching, "max_spec_bytes")
        limit = getattr(self._limits, name)
        received = 0

        def check(size: int) -> None:
            if size > limit:
                # FastAPI turns any other exception from a form's parser into a 400.
                raise HTTPException(
                    413, f"The request is over the limit of {limit:,} bytes ({setting_name(name)})."
                )

        async def receive_within_limit() -> Message:
            nonlocal received
            check(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        return await self._app(scope, receive_within_limit, send)
