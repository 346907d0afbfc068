"""Routes through which a user's own training loop reports a run."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool

from normlab.errors import Deleted, NotFound, TooLarge
from normlab.records import WEIGHTS_FILE
from normlab.schema.answers import Checkpoint, Receipt
from normlab.schema.events import LARGEST_STEP, Events, TrackingRequest
from normlab.service.context import Service
from normlab.service.scratch import scratch_folder
from normlab.service.store.runs import find_run
from normlab.service.tracked import reports
from normlab.web.api.files import save_body
from normlab.web.api.openapi import BINARY_BODY, EVENTS_BODY, TRACKING_BODY
from normlab.web.concurrency import slot
from normlab.web.dependencies import CurrentService, json_body
from normlab.web.problems import problems

router = APIRouter(
    prefix="/tracking/{key}", tags=["Tracking"], responses=problems(NotFound, Deleted, TooLarge)
)

Key = Annotated[
    str,
    Path(
        pattern=r"^[A-Za-z0-9_-]{8,64}$",
        description="Made up by the caller for each run, such as a UUID. So a run can begin offline.",
    ),
]


@router.put("", openapi_extra=TRACKING_BODY)
def start_tracking(
    key: Key, body: Annotated[TrackingRequest, json_body(TrackingRequest)], service: CurrentService
) -> Receipt:
    """Start a run that you train yourself. Sent again with the same key, it changes nothing."""
    return _receipt(service, reports.start(service, key, body))


@router.post("/events", openapi_extra=EVENTS_BODY)
def report_events(key: Key, body: Annotated[Events, json_body(Events)], service: CurrentService) -> Receipt:
    """Store all of the events, or none. Sending them again doubles nothing.

    A run that stays silent for `lease_seconds` counts as failed, until it is heard from again.
    """
    run_id, skipped = reports.report(service, key, body.events, skip_full_series=body.skip_full_series)
    return _receipt(service, run_id).model_copy(update={"skipped": skipped})


@router.put("/checkpoints/{ref}", openapi_extra=BINARY_BODY)
async def upload_weights(
    key: Key,
    ref: Literal["last", "best"],
    step: Annotated[int, Query(ge=0, le=LARGEST_STEP)],
    request: Request,
    service: CurrentService,
) -> Checkpoint:
    """The body is a safetensors file. It becomes the checkpoint's `model.safetensors`."""
    async with contextmanager_in_threadpool(scratch_folder(service.settings)) as scratch:
        (upload := scratch / "upload").mkdir()
        await save_body(request, upload / WEIGHTS_FILE)
        async with slot(request, "storing"):
            kept = await run_in_threadpool(reports.keep_weights, service, key, ref, step, upload)
    return Checkpoint.model_validate(kept)


def _receipt(service: Service, run_id: int) -> Receipt:
    with service.database.reading() as session:
        run = find_run(session, run_id)
    return Receipt(
        run_id=run.id,
        experiment_id=run.experiment_id,
        status=run.status,
        lease_seconds=service.settings.lease_seconds,
        missing=run.missing,
    )
