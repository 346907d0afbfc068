"""What routes ask for."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Header, Path, Query, Request, params
from fastapi.concurrency import run_in_threadpool
from fastapi.dependencies.utils import get_flat_params
from pydantic import BaseModel, ValidationError
from sqlalchemy.orm import Session

from normlab.errors import MOST_FAULTS, Fault, Invalid
from normlab.schema.tags import LabelChanges
from normlab.service.caller import Caller
from normlab.service.context import Service
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.paging import Origin
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Run
from normlab.spec import read_document
from normlab.spec.short_names import shorten
from normlab.web.access import caller_of
from normlab.web.concurrency import limited, slot

Body = TypeVar("Body", bound=BaseModel)

NOBODY = Caller("", "viewer")

RowId = Annotated[int, Path(ge=0, le=LARGEST_INTEGER)]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in one page.")]
PageToken = Annotated[str | None, Query(description="The `next_page_token` of the page before.")]
TagFilter = Annotated[
    list[str] | None,
    Query(
        max_length=20, description="Only those with each tag. A run and its experiment share their tags here."
    ),
]
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=200, description="Send a request again with the same key, and it is queued only once."),
]


async def _origin(
    owner: Annotated[str | None, Query(description="Only this person's.")] = None,
    since: Annotated[datetime | None, Query(description="Only those made from this date or time on.")] = None,
    before: Annotated[datetime | None, Query(description="Only those made before this date or time.")] = None,
) -> Origin:
    return Origin(owner, since, before)


OriginFilter = Annotated[Origin, Depends(_origin)]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return replace(service, caller=caller_of(request) or NOBODY)


CurrentService = Annotated[Service, Depends(_service)]


def _reading(service: CurrentService, _: Annotated[None, limited("reading")]) -> Iterator[Session]:
    with service.database.reading() as session:
        yield session


# It closes before the answer is sent, so a download or an event stream holds no connection.
Reading = Annotated[Session, Depends(_reading, scope="function")]


def _run(run_id: RowId, session: Reading) -> Run:
    return find_run(session, run_id)


FoundRun = Annotated[Run, Depends(_run)]


async def _document(request: Request, service: CurrentService) -> AsyncIterator[dict[str, Any]]:
    content = await request.body()
    async with slot(request, "planning"):
        yield await run_in_threadpool(read_document, content, service.settings)


# YAML or JSON whatever the Content-Type says, since curl's default says neither.
Document = Annotated[dict[str, Any], Depends(_document, scope="function")]


def json_body(shape: type[Body]) -> Any:
    """A dependency. Unlike FastAPI's own, it ignores the Content-Type, and parses off the event loop."""

    def parse(content: bytes) -> Body:
        try:
            return shape.model_validate_json(content)
        except ValidationError as error:
            raise Invalid.from_validation(error.errors(include_input=False)) from None

    async def read(request: Request) -> AsyncIterator[Body]:
        content = await request.body()
        async with slot(request, "writing"):
            yield await run_in_threadpool(parse, content)

    return Depends(read, scope="function")


NewLabels = Annotated[LabelChanges, json_body(LabelChanges)]


async def _refuse_unknown_parameters(request: Request) -> None:
    """With a misspelt filter, a list would come back unfiltered, in silence."""
    if not request.query_params:
        return
    fields = get_flat_params(request.scope["route"].dependant)
    elsewhere = params.Path, params.Header, params.Cookie
    known = sorted({field.alias for field in fields if not isinstance(field.field_info, elsewhere)})
    if unknown := [name for name in request.query_params if name not in known]:
        message = f"is not a parameter of this address, which takes {', '.join(known) or 'none'}"
        raise Invalid([Fault(place=shorten(name), message=message) for name in unknown[:MOST_FAULTS]])


ONLY_KNOWN_PARAMETERS = Depends(_refuse_unknown_parameters)
