"""Server-sent events. They are read from the database, so any API process can serve them."""

import itertools
from collections.abc import AsyncIterable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Self

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy.orm import Session

from normlab.errors import NotFound
from normlab.records import FINISHED
from normlab.schema.answers import FromRow, Metrics, Run
from normlab.service.describe import describe_run
from normlab.service.news import ActivityTopic, RunTopic
from normlab.service.store import logs, metrics, tables
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.database import OUTAGES
from normlab.service.store.runs import find_run
from normlab.web.concurrency import slot
from normlab.web.dependencies import CurrentService, Reading, RowId
from normlab.web.problems import problems
from normlab.web.watcher import following

router = APIRouter(tags=["Events"])

RECONNECT_MILLISECONDS = 500
MAX_POINTS_PER_EVENT = 1000
# An event's id comes back in a header. A listener that reconnects hears any further series anew.
MAX_SERIES_IN_ID = 20


class LogLine(FromRow):
    at: datetime
    message: str


Counter = Annotated[int, Field(ge=0, le=LARGEST_INTEGER)]


class Position(BaseModel):
    """How much of a run a listener has heard. As JSON, it is each event's id."""

    attempt: Counter = 0
    log_id: Counter = 0
    rewrites: Counter = 0
    # One for each series: a step's validation scores are stored some time after its loss.
    steps: dict[str, Counter] = Field(default_factory=dict, max_length=100)

    @classmethod
    def parse(cls, event_id: str) -> Self:
        try:
            return cls.model_validate_json(event_id)
        except ValidationError:
            return cls()

    def follow_rewinds(self, run: Run) -> None:
        for interruption in run.interruptions:
            if interruption.attempt >= self.attempt and interruption.resumed_from_step is not None:
                self.attempt = interruption.attempt + 1
                self.steps = {
                    name: min(step, interruption.resumed_from_step) for name, step in self.steps.items()
                }


@dataclass
class RunFeed:
    run_id: int
    position: Position
    last_sent: Run | None = None

    def news(self, session: Session) -> list[ServerSentEvent]:
        row = session.get(tables.Run, self.run_id)
        if row is None:
            return [ServerSentEvent(event="end", data={"status": "deleted"})]
        run, position, events = describe_run(session, row), self.position, []

        position.follow_rewinds(run)
        if position.rewrites != row.rewrites:  # A point has come late, or has replaced another.
            position.rewrites, position.steps = row.rewrites, {}
        if series := metrics.read(session, run.id, max_points=MAX_POINTS_PER_EVENT, after=position.steps):
            position.steps |= {name: points.steps[-1] for name, points in series.items()}
            events.append(self._event("metrics", Metrics(series=series)))
        for line in logs.read(session, run.id, position.log_id):
            position.log_id = line.id
            events.append(self._event("log", LogLine.model_validate(line)))
        if run != self.last_sent:
            self.last_sent = run
            events.append(self._event("run", run))
        if run.status in FINISHED:
            events.append(ServerSentEvent(event="end", data={"status": run.status}))
        return events

    def _event(self, name: str, data: BaseModel) -> ServerSentEvent:
        steps = dict(itertools.islice(self.position.steps.items(), MAX_SERIES_IN_ID))
        position = self.position.model_copy(update={"steps": steps})
        return ServerSentEvent(event=name, data=data, id=position.model_dump_json(ensure_ascii=True))


def _run_feed(run_id: RowId, session: Reading, last_event_id: Annotated[str, Header()] = "") -> RunFeed:
    """A dependency, because it is too late for a 404 once the stream has begun."""
    find_run(session, run_id)
    return RunFeed(run_id, Position.parse(last_event_id))


@router.get("/runs/{run_id}/events", response_class=EventSourceResponse, responses=problems(NotFound))
async def follow_run(
    feed: Annotated[RunFeed, Depends(_run_feed)], service: CurrentService, request: Request
) -> AsyncIterable[ServerSentEvent]:
    """`metrics` (new points), `log` (a line), `run` (the run, when it changes) and at last `end`.

    After a run resumes from an earlier step, the points from there on are sent again.
    After a point comes late or replaces another, all are.
    """

    def read() -> list[ServerSentEvent]:
        with service.database.reading() as session:
            return feed.news(session)

    yield ServerSentEvent(retry=RECONNECT_MILLISECONDS)
    async with following(RunTopic(feed.run_id), request) as changes:
        while True:
            try:
                async with slot(request, "streaming"):
                    events = await run_in_threadpool(read)
            except OUTAGES:
                return  # The listener connects again, from the last event that it really got.
            for event in events:
                yield event
                if event.event == "end":
                    return
            try:
                await anext(changes)
            except StopAsyncIteration:
                return


@router.get("/events", response_class=EventSourceResponse)
async def follow_activity(
    request: Request,
    experiment: Annotated[
        int | None, Query(ge=0, le=LARGEST_INTEGER, description="An experiment's id.")
    ] = None,
) -> AsyncIterable[ServerSentEvent]:
    """`activity`, at once and whenever a run is added, advances or changes its status. It never ends."""
    yield ServerSentEvent(retry=RECONNECT_MILLISECONDS)
    async with following(ActivityTopic(experiment), request) as activities:
        async for activity in activities:
            yield ServerSentEvent(event="activity", data=activity)
