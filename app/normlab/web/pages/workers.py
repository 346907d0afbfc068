"""The page of the workers and the queue."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from sqlalchemy import select

from normlab.schema import answers
from normlab.schema.answers import Workers
from normlab.service.describe import describe_runs
from normlab.service.queue.fairness import IS_READY, first_in_line, line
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
    running = select(Run).where(Run.status == "running", Run.kind != "tracked").order_by(Run.id)
    queued = [
        run
        for turn in line(session, IS_READY, Run.ranks.expression)[:QUEUE_SHOWN]
        for run in session.scalars(first_in_line(turn.owner, IS_READY, Run).limit(QUEUE_SHOWN))
    ]
    workers, leased = list_workers(session), describe_runs(session, session.scalars(running).all())
    names = {worker.name for worker in workers.items}
    page = WorkersPage(
        workers=workers,
        running=[run for run in leased if run.worker in names],
        abandoned=[run for run in leased if run.worker not in names],
        next_in_queue=sorted(describe_runs(session, queued), key=lambda run: run.queue_place or 0)[
            :QUEUE_SHOWN
        ],
    )
    return render(request, "workers.html", page)
