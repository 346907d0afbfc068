"""What routes ask for."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from fastapi import Depends, Header, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.orm import Session

from normlab.service.context import Service
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Run
from normlab.spec import read_document

RowId = Annotated[int, Path(ge=0, le=LARGEST_INTEGER)]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in one page.")]
PageToken = Annotated[str | None, Query(description="The `next_page_token` of the page before.")]
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=200, description="Send a request again with the same key, and it is queued only once."),
]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]


async def _turn_to_read(request: Request) -> AsyncIterator[None]:
    async with request.app.state.readers:
        yield


def _reading(
    service: CurrentService, _: Annotated[None, Depends(_turn_to_read, scope="function")]
) -> Iterator[Session]:
    with service.database.reading() as session:
        yield session


# It closes before the answer is sent, so a download or an event stream holds no connection.
Reading = Annotated[Session, Depends(_reading, scope="function")]


def _run(run_id: RowId, session: Reading) -> Run:
    return find_run(session, run_id)


FoundRun = Annotated[Run, Depends(_run)]


async def _document(request: Request, service: CurrentService) -> dict[str, Any]:
    return await run_in_threadpool(read_document, await request.body(), service.settings)


# YAML or JSON whatever the Content-Type says, since curl's default says neither.
Document = Annotated[dict[str, Any], Depends(_document)]
