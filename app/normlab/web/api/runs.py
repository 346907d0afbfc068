"""Routes that list runs and steer them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy.orm import Session

from normlab.diagnosis import Health
from normlab.errors import Conflict, Invalid, NotFound, TooLarge
from normlab.records import Status
from normlab.schema.answers import Experiment, Page, Run
from normlab.schema.listings import Listing
from normlab.service import experiments, tagging, trash
from normlab.service.context import Service
from normlab.service.describe import describe_run, describe_runs
from normlab.service.queue import transitions, trials
from normlab.service.store import runs as stored
from normlab.service.store import tables
from normlab.service.store.checkpoints import tidy_up_after
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.paging import PageRequest
from normlab.web.api.experiments import created
from normlab.web.api.openapi import CONTINUE_BODY, LABELS_BODY, RERUN_BODY
from normlab.web.concurrency import limited
from normlab.web.dependencies import (
    CurrentService,
    Document,
    FoundRun,
    IdempotencyKey,
    Limit,
    NewLabels,
    OriginFilter,
    PageToken,
    Reading,
    RowId,
    TagFilter,
)
from normlab.web.problems import problems

router = APIRouter(prefix="/runs", tags=["Runs"], responses=problems(NotFound))

CSV_PAGE_SIZE = 1000

if TYPE_CHECKING:
    Order = str
else:
    Order = Literal[*(sign + key for key in stored.SORT_KEYS for sign in ("", "-"))]


@router.get("", response_model=Page[Run], responses={200: {"content": {"text/csv": {}}}})
def list_runs(
    session: Reading,
    origin: OriginFilter,
    experiment: Annotated[
        int | None, Query(ge=0, le=LARGEST_INTEGER, description="An experiment's id.")
    ] = None,
    status: Annotated[list[Status] | None, Query()] = None,
    dataset: str | None = None,
    health: Health | None = None,
    tag: TagFilter = None,
    order_by: Annotated[
        Order,
        Query(description="A rank puts the best first within each dataset and metric."),
    ] = "-id",
    limit: Limit = 100,
    page_token: PageToken = None,
    form: Annotated[
        Literal["json", "csv"], Query(alias="format", description="CSV has every run that matches, unpaged.")
    ] = "json",
) -> Page[Run] | Response:
    def read(page: PageRequest) -> Page[Run]:
        rows, next_token = stored.list_runs(
            session,
            page,
            experiment_id=experiment,
            statuses=status or (),
            dataset=dataset,
            health=health,
            tags=tag or (),
            origin=origin,
        )
        return Page(items=describe_runs(session, rows), next_page_token=next_token)

    if form == "json":
        return read(PageRequest(order_by, limit, page_token))
    runs = Listing((page := read(PageRequest(order_by, CSV_PAGE_SIZE))).items)
    while page.next_page_token:
        runs += (page := read(PageRequest(order_by, CSV_PAGE_SIZE, page.next_page_token))).items
    headers = {"Content-Disposition": 'attachment; filename="runs.csv"'}
    return Response(runs.to_csv(), headers=headers, media_type="text/csv")


@router.get("/{run_id}")
def get_run(run: FoundRun, session: Reading) -> Run:
    return describe_run(session, run)


@router.patch("/{run_id}", responses=problems(Conflict), openapi_extra=LABELS_BODY)
def update_run(run_id: RowId, changes: NewLabels, service: CurrentService, session: Reading) -> Run:
    """Change its name, tags, notes or priority."""
    tagging.label_run(service, run_id, changes)
    return describe_run(session, stored.find_run(session, run_id))


@router.delete("/{run_id}", status_code=204, responses=problems(Conflict), dependencies=[limited("storing")])
def delete_run(run_id: RowId, service: CurrentService) -> None:
    """Move it to the trash. An experiment goes with its last run."""
    trash.delete_run(service, run_id)


@router.post("/{run_id}/cancel", responses=problems(Conflict))
def cancel_run(run_id: RowId, service: CurrentService) -> Run:
    """End it for good. A running run stops within two seconds, and keeps what it logged."""
    return _steer(service, run_id, "cancelled", transitions.cancel)


@router.post("/{run_id}/pause", responses=problems(Conflict))
def pause_run(run_id: RowId, service: CurrentService) -> Run:
    """Save its state after the current step, and free its worker."""
    return _steer(service, run_id, "paused", transitions.pause)


@router.post("/{run_id}/resume", responses=problems(Conflict))
def resume_run(run_id: RowId, service: CurrentService) -> Run:
    """Queue a paused run, to go on from where it stopped."""
    return _steer(service, run_id, "resumed", transitions.resume)


@router.post(
    "/{run_id}/rerun", status_code=201, responses=problems(Conflict, TooLarge), openapi_extra=RERUN_BODY
)
def rerun(
    run_id: RowId,
    body: Document,
    service: CurrentService,
    request: Request,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Experiment:
    """Queue a new experiment from this run's spec and a patch, such as the `fix` of a finding."""
    experiment_id = experiments.rerun(service, run_id, _patch_in(body), idempotency_key=idempotency_key)
    return created(service, experiment_id, request, response)


@router.post(
    "/{run_id}/continue", status_code=201, responses=problems(Conflict, TooLarge), openapi_extra=CONTINUE_BODY
)
def continue_run(
    run_id: RowId,
    body: Document,
    service: CurrentService,
    request: Request,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Experiment:
    """Queue a new run that starts from a finished run's weights, with a fresh optimizer and schedule."""
    ref = body.pop("ref", None) or "last"
    length = {
        f"training.{unit}": count
        for unit in ("epochs", "steps")
        if (count := body.pop(unit, None)) is not None
    }
    if len(length) > 1:
        raise Invalid.at("steps", "give either epochs or steps")
    patch = length | _patch_in(body)
    experiment_id = experiments.continue_run(service, run_id, ref, patch, idempotency_key=idempotency_key)
    return created(service, experiment_id, request, response)


def _patch_in(body: dict[str, Any]) -> dict[str, Any]:
    patch = body.get("patch") or {}
    if body.keys() - {"patch"} or not isinstance(patch, dict):
        raise Invalid.at(
            "patch", 'Send dotted paths and their values, as {"patch": {"training.epochs": 10}}.'
        )
    return patch


def _steer(
    service: Service, run_id: int, action: str, transition: Callable[[Session, tables.Run], None]
) -> Run:
    with service.database.writing() as session:
        row = stored.find_run(session, run_id, lock=True)
        service.caller.require_own(row, f"Run {run_id}")
        transition(session, row)
        service.caller.audit(session, action, *experiments.audited(row))
        followers = trials.follow(session, row)
        session.flush()
        run = describe_run(session, row)
    service.reconciler.nudge()
    tidy_up_after(service.database, service.storage, [row, *followers])
    return run
