"""The route that lists workers."""

from fastapi import APIRouter
from sqlalchemy import func, select

from normlab.schema.answers import Worker, Workers
from normlab.service.queue.fairness import IS_READY
from normlab.service.store import workers as stored
from normlab.service.store.columns import now
from normlab.service.store.tables import Run, Seat
from normlab.web.dependencies import Reading

router = APIRouter(tags=["Workers"])


@router.get("/workers")
def list_workers(session: Reading) -> Workers:
    """The workers that are alive, with their devices and the outcome of the kernels' check on each."""
    leased = select(Run.worker, Run.id).filter_by(status="running").order_by(Run.id)
    seated = select(Seat.worker, Seat.run_id).where(Seat.rank > 0, Seat.lease_expires_at >= now())
    running = [*session.execute(leased), *session.execute(seated)]
    workers = [Worker.model_validate(row) for row in stored.list_workers(session)]
    for worker in workers:
        worker.run_ids = [run_id for name, run_id in running if name == worker.name]
    queued = session.execute(select(func.count()).where(Run.status == "queued", IS_READY)).scalar_one()
    return Workers(items=workers, queued_runs=queued)
