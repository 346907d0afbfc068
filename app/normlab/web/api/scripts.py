"""Routes for the code that scripts run from, and the files that they leave."""

import re
from pathlib import PurePosixPath

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from sqlalchemy import select

from normlab.errors import Conflict, NotFound, TooLarge
from normlab.records import StoredFile
from normlab.schema.answers import Page
from normlab.schema.scripts import Code
from normlab.service.scratch import scratch_folder
from normlab.service.scripts import code
from normlab.service.store import tables
from normlab.web.api.files import BINARY, save_body, send_stored_file
from normlab.web.api.openapi import BINARY_BODY
from normlab.web.concurrency import slot
from normlab.web.dependencies import CurrentService, FoundRun, Reading
from normlab.web.problems import problems

router = APIRouter(tags=["Scripts"], responses=problems(NotFound))

# No SVG, which can hold scripts.
IMAGE_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif"}


@router.post("/code", status_code=201, responses=problems(TooLarge), openapi_extra=BINARY_BODY)
async def upload_code(request: Request, service: CurrentService) -> Code:
    """The body is a zip of a script's folder. Unless a run names its hash within a day, it is removed."""
    async with contextmanager_in_threadpool(scratch_folder(service.settings)) as scratch:
        (upload := scratch / "upload").mkdir()
        await save_body(request, upload / code.FILE_NAME)
        async with slot(request, "storing"):
            stored = await run_in_threadpool(code.add, service, upload)
    return Code(hash=stored.hash, size=stored.size)


@router.get(
    "/runs/{run_id}/code",
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}} | problems(Conflict),
)
def download_code(run: FoundRun, request: Request, session: Reading, service: CurrentService) -> Response:
    """The folder from which a script runs, as a zip."""
    if run.script is None:
        raise NotFound(f"Run {run.id} has no code: only a script that a worker runs has.")
    stored = session.get_one(tables.Code, run.script.code_hash)
    return send_stored_file(
        request,
        service.storage,
        stored.folder,
        stored.file,
        save_as=f"run-{run.id}-code.zip",
        media_type="application/zip",
        remedy="Restore it, or send the same code again.",
    )


@router.get("/runs/{run_id}/outputs")
def list_outputs(run: FoundRun, session: Reading) -> Page[StoredFile]:
    """The files of a script's output folder, each named by its path there."""
    rows = session.scalars(select(tables.Output).filter_by(run_id=run.id))
    files = (StoredFile(name=row.name, size=row.size, sha256=row.sha256) for row in rows)
    return Page(items=sorted(files, key=lambda file: file.name))


@router.get(
    "/runs/{run_id}/outputs/{path:path}",
    response_class=Response,
    responses={200: {"content": {kind: {} for kind in (BINARY, *IMAGE_TYPES.values())}}} | problems(Conflict),
)
def download_output(
    run: FoundRun, path: str, request: Request, session: Reading, service: CurrentService
) -> Response:
    """Supports `Range` and `If-None-Match`. The ETag is the file's SHA-256."""
    if (output := session.get(tables.Output, (run.id, path))) is None:
        raise NotFound(f"Run {run.id} has no output {path[:200]!r}.")
    return send_stored_file(
        request,
        service.storage,
        output.folder,
        output.file,
        save_as=re.sub("[^A-Za-z0-9._-]", "_", PurePosixPath(path).name),
        media_type=IMAGE_TYPES.get(PurePosixPath(path).suffix.lower(), BINARY),
        remedy="Ask again if its script has just replaced it. Otherwise restore it, or run the run again.",
    )
