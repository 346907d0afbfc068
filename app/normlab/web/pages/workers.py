"""The page of the workers and the queue."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from sqlalchemy import select

from normlab.schema import answers
from normlab.schema.answers import Workers
from normlab.service.describe import describe_runs
from normlab.service.queue.claims import IS_READY
from normlab.service.store.tables import Run
from normlab.web.api.workers import list_workers
from normlab.web.dependencies import Reading
from normlab.web.pages.rendering import render

router = APIRouter()

QUEUE_SHOWN = 10


@dataclass(frozen=True)
class WorkersPage:
    workers: Workers
    running: list[answers.Run]
    abandoned: list[answers.Run]
    """Their workers have gone, and their leases have yet to expire."""
    next_in_queue: list[answers.Run]


@router.get("/workers")
def show_workers(request: Request, session: Reading) -> Response:
    running = select(Run).filter_by(status="running", kind="trained").order_by(Run.id)
    queued = (
        select(Run)
        .where(Run.status == "queued", IS_READY)
        .order_by(Run.priority.desc(), Run.id)
        .limit(QUEUE_SHOWN)
    )
    workers, leased = list_workers(session), describe_runs(session, session.scalars(running).all())
    names = {worker.name for worker in workers.items}
    page = WorkersPage(
        workers=workers,
        running=[run for run in leased if run.worker in names],
        abandoned=[run for run in leased if run.worker not in names],
        next_in_queue=describe_runs(session, session.scalars(queued).all()),
    )
    return render(request, "workers.html", page)
