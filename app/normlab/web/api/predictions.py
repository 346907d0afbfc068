"""Routes that send new data through a run's model."""

import asyncio
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from pydantic import Field
from starlette.datastructures import UploadFile

from normlab.datasets.options import checked_options
from normlab.datasets.packing import zip_in_order
from normlab.errors import Conflict, Invalid, NotFound, TooLarge, Unavailable
from normlab.predictions.generation import Generated, Generation
from normlab.records import FINISHED
from normlab.schema.answers import Page, Prediction, error_of
from normlab.service import predictions
from normlab.service.context import Service
from normlab.service.news import PredictionTopic
from normlab.service.scratch import scratch_folder
from normlab.service.store import predictions as stored
from normlab.service.store.paging import PageRequest
from normlab.web.api.files import BINARY, save_body, send_stored_file
from normlab.web.concurrency import limited, slot
from normlab.web.dependencies import (
    CurrentService,
    FoundRun,
    IdempotencyKey,
    Limit,
    OriginFilter,
    PageToken,
    Reading,
    RowId,
)
from normlab.web.problems import problems
from normlab.web.watcher import following

router = APIRouter(tags=["Predictions"], responses=problems(NotFound))

MEDIA_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}
# A request looks for itself at first, so that a small prediction is answered at once. Then it shares a poll.
SHORTEST_POLL_SECONDS, BRISK_SECONDS = 0.02, 1
LONGEST_WAIT_SECONDS = 300

_FILE = {"type": "string", "format": "binary"}
_FORM = {"schema": {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}}
BARE_DATA = {
    "application/json": {
        "schema": {"type": "array", "items": {"type": "object"}},
        "example": [{"age": 41, "income": "$2,100.00"}],
    },
    BINARY: {"schema": _FILE},
}
DATA_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": _FORM, **BARE_DATA}}}

Wait = Annotated[
    float,
    Field(
        ge=0, le=LONGEST_WAIT_SECONDS, description="Answer once it has finished, or after so many seconds."
    ),
]


class Submission(predictions.PredictionRequest):
    wait: Wait = 0


@router.post(
    "/runs/{run_id}/predictions",
    status_code=201,
    openapi_extra=DATA_BODY,
    responses=problems(Conflict, TooLarge),
)
async def start_prediction(
    run_id: RowId,
    submission: Annotated[Submission, Query()],
    request: Request,
    response: Response,
    service: CurrentService,
    idempotency_key: IdempotencyKey = None,
) -> Prediction:
    """The body is the data: a file, rows as JSON, or a form whose `file` is one file or several images.

    A form may also carry the parameters. Data that does not fit the model makes the prediction fail.
    """
    await run_in_threadpool(predictions.admit, service, run_id, submission.ref)
    async with contextmanager_in_threadpool(scratch_folder(service.settings)) as scratch:
        (upload := scratch / "upload").mkdir()
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            submission = await _save_form(request, submission, upload / stored.INPUT_FILE)
        else:
            await save_body(request, upload / stored.INPUT_FILE)
        async with slot(request, "storing"):
            made = await run_in_threadpool(
                predictions.submit, service, run_id, upload, submission, idempotency_key
            )
    response.headers["Location"] = request.app.url_path_for("get_prediction", prediction_id=made)
    return await get_prediction(made, request, service, submission.wait)


@router.post("/runs/{run_id}/generate", responses=problems(Conflict))
async def generate_text(
    run_id: RowId, generation: Generation, request: Request, service: CurrentService, ref: str | None = None
) -> Generated:
    """Have a worker continue a prompt with a run's language model. `ref` names a checkpoint."""
    async with slot(request, "storing"):
        made = await run_in_threadpool(predictions.submit_generation, service, run_id, generation, ref)
    prediction = await get_prediction(made, request, service, LONGEST_WAIT_SECONDS)
    if prediction.error and prediction.error.code == "invalid":
        raise Invalid.at("prompt", prediction.error.message)
    if prediction.error:
        raise error_of(prediction.error)
    if prediction.status == "cancelled":
        raise Conflict(f"It was cancelled, as prediction {made}.")
    if prediction.summary is None:
        raise Unavailable(f"No worker has finished it yet. It goes on as prediction {made}.")
    return Generated(
        text=f"{generation.prompt}{prediction.summary.preview[0].prediction}", seed=generation.seed
    )


@router.get("/runs/{run_id}/predictions")
def list_predictions(
    run: FoundRun, session: Reading, origin: OriginFilter, limit: Limit = 100, page_token: PageToken = None
) -> Page[Prediction]:
    """Those that have not expired, the newest first."""
    rows, next_token = stored.list_predictions(
        session, run.id, PageRequest(limit=limit, token=page_token), origin
    )
    return Page(items=predictions.describe(session, rows), next_page_token=next_token)


@router.get("/predictions/{prediction_id}")
async def get_prediction(
    prediction_id: RowId, request: Request, service: CurrentService, wait: Annotated[Wait, Query()] = 0
) -> Prediction:
    """Its progress and, once it has succeeded, its first rows, scores and warnings."""
    began = time.monotonic()

    async def read() -> Prediction:
        async with slot(request, "reading"):
            return await run_in_threadpool(_read, service, prediction_id)

    while (prediction := await read()).status not in FINISHED and (waited := time.monotonic() - began) < wait:
        if waited > BRISK_SECONDS:
            with suppress(TimeoutError):
                await asyncio.wait_for(_end_of(prediction_id, request), wait - waited)
            return await read()
        await asyncio.sleep(min(max(waited / 8, SHORTEST_POLL_SECONDS), wait - waited))
    return prediction


@router.head("/predictions/{prediction_id}/result", include_in_schema=False)
@router.get(
    "/predictions/{prediction_id}/result",
    response_class=Response,
    responses={200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}} | problems(Conflict),
)
def download_prediction(
    prediction_id: RowId, request: Request, session: Reading, service: CurrentService
) -> Response:
    """One row for each input row, in order. Supports `Range` and `If-None-Match`."""
    prediction = stored.find_prediction(session, prediction_id)
    if prediction.result is None:
        cause = f" {prediction.error.message}" if prediction.error else ""
        raise Conflict(f"Prediction {prediction_id} has no result: its status is {prediction.status}.{cause}")
    return send_stored_file(
        request,
        service.storage,
        stored.result_folder(prediction),
        prediction.result,
        save_as=f"run-{prediction.run_id}-predictions-{prediction.id}.{prediction.format}",
        media_type=MEDIA_TYPES[prediction.format],
        remedy="Predict again.",
    )


@router.post("/predictions/{prediction_id}/cancel", responses=problems(Conflict))
def cancel_prediction(prediction_id: RowId, service: CurrentService) -> Prediction:
    predictions.cancel(service, prediction_id)
    return _read(service, prediction_id)


@router.delete("/predictions/{prediction_id}", status_code=204, dependencies=[limited("storing")])
def delete_prediction(prediction_id: RowId, service: CurrentService) -> None:
    """With its data and its result, without waiting for it to expire."""
    predictions.delete(service, prediction_id)


async def _end_of(prediction_id: int, request: Request) -> None:
    async with following(PredictionTopic(prediction_id), request) as statuses:
        async for status in statuses:
            if status is None or status in FINISHED:
                return


def _read(service: Service, prediction_id: int) -> Prediction:
    with service.database.reading() as session:
        return predictions.describe(session, [stored.find_prediction(session, prediction_id)])[0]


async def _save_form(request: Request, query: Submission, target: Path) -> Submission:
    """Returns the query with the form's other fields added."""
    async with request.form() as form:
        files = [each for each in form.getlist("file") if isinstance(each, UploadFile)]
        if not files:
            raise Invalid.at("file", "The form has no file. With curl, that is -F file=@new.csv.")
        async with slot(request, "storing"):
            await run_in_threadpool(_save_files, files, target)
        name = files[0].filename if len(files) == 1 else f"{len(files):,} images"
        fields = {key: form.getlist(key) if key == "missing" else form[key] for key in form if key != "file"}
    return checked_options(
        {"name": name or None} | query.model_dump(exclude_defaults=True) | fields, Submission
    )


def _save_files(files: list[UploadFile], target: Path) -> None:
    if len(files) > 1:
        zip_in_order(((each.filename or str(place), each.file) for place, each in enumerate(files)), target)
        return
    with target.open("wb") as file:
        shutil.copyfileobj(files[0].file, file)
