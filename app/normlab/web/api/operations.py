"""What an operator's tools read: a health check and Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normlab.errors import Unavailable
from normlab.records import Status
from normlab.service.queue.fairness import IS_READY
from normlab.service.store.columns import now
from normlab.service.store.database import Database
from normlab.service.store.runs import count_by_status
from normlab.service.store.tables import Run
from normlab.service.store.workers import list_workers
from normlab.web.concurrency import limited
from normlab.web.dependencies import CurrentService
from normlab.web.problems import problems

router = APIRouter(tags=["Operations"], responses=problems(Unavailable))


@router.get("/healthz", dependencies=[limited("health")])
def check_health(service: CurrentService) -> dict[str, str]:
    """Answers 200 while the API can reach its database. It needs no token."""
    with service.database.reading() as session:
        session.execute(select(1))
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_prometheus_metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.prometheus), media_type=CONTENT_TYPE_LATEST)


def create_registry(database: Database) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(QueueCollector(database))
    ProcessCollector(registry=registry)
    return registry


class QueueCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._database.reading() as session:
            counts, workers = count_by_status(session), list_workers(session)
            oldest, clock = session.execute(
                select(func.min(Run.created_at), now()).where(Run.status == "queued", IS_READY)
            ).one()

        runs = GaugeMetricFamily("normlab_runs", "Runs by status.", labels=["status"])
        for status in get_args(Status):
            runs.add_metric([status], counts.get(status, 0))
        yield runs
        waited = (clock - oldest).total_seconds() if oldest else 0
        yield GaugeMetricFamily(
            "normlab_oldest_queued_run_seconds", "The age of the oldest queued run.", waited
        )
        yield GaugeMetricFamily("normlab_workers", "Workers that are alive.", len(workers))
        failing = sum(device.problem is not None for worker in workers for device in worker.devices)
        yield GaugeMetricFamily(
            "normlab_failing_devices", "Devices on which the kernels fail their check.", failing
        )


class RequestTimer:
    """Times each request up to the start of its answer, since a stream may stay open for hours."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "normlab_request_seconds",
            "Time to the start of an answer.",
            ["route", "status"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def send_timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", None) or "other"
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - began)
            await send(message)

        await self._app(scope, receive, send_timed)
