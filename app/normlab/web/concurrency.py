"""Each kind of request has its own concurrency limit, so that none can hold all of the server's threads.

A request that waits for a slot holds neither a thread nor a connection to the database.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import Depends, Request

Work = Literal["reading", "streaming", "writing", "planning", "uploading", "storing", "predicting", "health"]

# Together they leave some of Starlette's 40 threads free. Readers stay well below the database's 25
# connections. Otherwise a burst fills every thread with requests that wait for a connection, while those that
# hold one wait for a thread.
AT_ONCE: dict[Work, int] = {
    "reading": 12,
    "streaming": 2,
    "writing": 4,
    "planning": 2,
    "uploading": 2,
    "storing": 4,
    "predicting": 1,
    "health": 1,
}


def create_limits() -> dict[Work, asyncio.Semaphore]:
    return {work: asyncio.Semaphore(count) for work, count in AT_ONCE.items()}


def slot(request: Request, work: Work) -> asyncio.Semaphore:
    """To hold with `async with`, once the request's body has arrived."""
    slots: dict[Work, asyncio.Semaphore] = request.app.state.concurrency
    return slots[work]


def limited(work: Work) -> Any:
    """A dependency that holds a slot until the route returns. Not for one that has yet to read its body."""

    async def hold(request: Request) -> AsyncIterator[None]:
        async with slot(request, work):
            yield

    return Depends(hold, scope="function")
