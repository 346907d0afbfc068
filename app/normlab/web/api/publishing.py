"""Routes for published models. `{model}` is a name, for its current version, or such as `churn@2`."""

import asyncio
import json
import time
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from normlab.datasets.options import ReadingOptions
from normlab.errors import Conflict, Invalid, NotFound, TooLarge, Unavailable
from normlab.schema.answers import Page, Prediction, error_of
from normlab.schema.publishing import Export, NewPublication, PredictedRows, Publication
from normlab.service import publishing
from normlab.service.context import Service
from normlab.service.store import predictions as stored
from normlab.service.store.checkpoints import find_checkpoint
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Checkpoint
from normlab.web.api.checkpoints import download_checkpoint_file
from normlab.web.api.files import BINARY
from normlab.web.api.openapi import json_request
from normlab.web.api.predictions import BARE_DATA, DATA_BODY, Submission, Wait, start_prediction
from normlab.web.concurrency import limited, slot
from normlab.web.dependencies import CurrentService, IdempotencyKey, Reading, RowId, json_body
from normlab.web.direct_predictions import LONGEST_SECONDS, DirectPredictions
from normlab.web.problems import problems

router = APIRouter(tags=["Published models"], responses=problems(NotFound, Conflict))

EXPORT_POLL_SECONDS = 0.5
LARGEST_ANSWER_BYTES = 32_000_000
ROWS_BODY = {"requestBody": {"required": True, "content": BARE_DATA}}

Label = Annotated[str, Path(description="A name, or one version of it.", examples=["churn", "churn@2"])]


def _published(model: Label, service: CurrentService) -> tuple[Publication, Checkpoint]:
    with service.database.reading() as session:  # Not the request's session, which a slow upload would hold.
        found = publishing.find(session, model)
        return found, find_checkpoint(session, found.run_id, found.ref)


Published = Annotated[tuple[Publication, Checkpoint], Depends(_published)]


@router.post(
    "/published", status_code=201, openapi_extra=json_request(NewPublication, name="churn", run_id=12)
)
def publish(
    body: Annotated[NewPublication, json_body(NewPublication)], service: CurrentService
) -> Publication:
    """Make a checkpoint of one of your runs the name's next version, and its current one."""
    return publishing.publish(service, body)


@router.get("/published")
def list_published(session: Reading, name: str | None = None) -> Page[Publication]:
    """Every version of every name, or of one."""
    return Page(items=publishing.list_versions(session, name))


@router.get("/published/{model}")
def get_published(published: Published) -> Publication:
    return published[0]


@router.post("/published/{model}/rollback", dependencies=[limited("writing")])
def roll_back(model: Label, service: CurrentService) -> Publication:
    """Make the version before the current one current, or else the one that is named."""
    return publishing.roll_back(service, model)


@router.delete("/published/{model}", status_code=204, dependencies=[limited("writing")])
def unpublish(model: Label, service: CurrentService) -> None:
    """Withdraw one version, or by the bare name all of them. Their runs stay, and can then be deleted."""
    publishing.withdraw(service, model)


@router.get(
    "/published/{model}/files/{file}",
    response_class=Response,
    responses={200: {"content": {BINARY: {}, "application/json": {}}}},
)
def download_published(
    model: Label, file: str, request: Request, session: Reading, service: CurrentService
) -> Response:
    """As a checkpoint's file is downloaded. Its ETag changes with the version."""
    found = publishing.find(session, model)
    return download_checkpoint_file(
        find_run(session, found.run_id), found.ref, file, request, session, service
    )


@router.post(
    "/published/{model}/predictions", status_code=201, openapi_extra=DATA_BODY, responses=problems(TooLarge)
)
async def start_published_prediction(
    published: Published,
    submission: Annotated[Submission, Query()],
    request: Request,
    response: Response,
    service: CurrentService,
    idempotency_key: IdempotencyKey = None,
) -> Prediction:
    """Queue a prediction for data of any size, as for a run."""
    if submission.ref is not None:
        raise Invalid.at("ref", "A published model is one checkpoint. Name a version instead, as in churn@2.")
    found = published[0]
    submission = submission.model_copy(update={"ref": found.ref})
    return await start_prediction(found.run_id, submission, request, response, service, idempotency_key)


@router.post("/published/{model}/predict", openapi_extra=ROWS_BODY, responses=problems(TooLarge))
async def predict_directly(
    published: Published,
    options: Annotated[ReadingOptions, Query()],
    request: Request,
    service: CurrentService,
) -> PredictedRows:
    """The body is a few rows as JSON, a small table or an image. The answer has their predictions."""
    (found, checkpoint), content = published, await request.body()
    if not content or request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise Invalid.at(
            "body", "Send rows as JSON, or a file's bytes. With curl, that is --data-binary @new.csv."
        )
    direct: DirectPredictions = request.app.state.direct_predictions
    if direct.can_load(checkpoint):
        async with slot(request, "predicting"):
            rows, summary = await run_in_threadpool(direct.predict, checkpoint, content, options)
        return PredictedRows(model=found.label, rows=rows, summary=summary)
    queued = Submission(
        **options.model_dump(exclude_defaults=True), ref=found.ref, format="jsonl", wait=LONGEST_SECONDS
    )
    prediction = await start_prediction(found.run_id, queued, request, Response(), service)
    return await run_in_threadpool(_rows_of, service, found, prediction)


@router.post("/runs/{run_id}/checkpoints/{ref}/onnx", tags=["Checkpoints"])
async def export_onnx(
    run_id: RowId, ref: str, service: CurrentService, wait: Annotated[Wait, Query()] = 0
) -> Export:
    """Have a worker add `model.onnx` to a finished run's checkpoint. Ask again until it has succeeded."""
    deadline = time.monotonic() + wait
    while True:
        export = await run_in_threadpool(publishing.export_onnx, service, run_id, ref)
        if export.file or time.monotonic() >= deadline:
            return export
        await asyncio.sleep(EXPORT_POLL_SECONDS)


def _rows_of(service: Service, found: Publication, prediction: Prediction) -> PredictedRows:
    if prediction.error:
        raise error_of(prediction.error)
    if prediction.summary is None or prediction.result is None:
        raise Unavailable(f"No worker has finished it yet. It goes on as prediction {prediction.id}.")
    if prediction.result.size > LARGEST_ANSWER_BYTES:
        raise TooLarge(
            f"That is too much for a direct answer. Download the result of prediction {prediction.id}."
        )
    with service.database.reading() as session:
        folder = stored.result_folder(stored.find_prediction(session, prediction.id))
    content = b"".join(service.storage.read(f"{folder}/{prediction.result.name}", 0, prediction.result.size))
    return PredictedRows(
        model=found.label, rows=list(map(json.loads, content.splitlines())), summary=prediction.summary
    )
