"""Routes that list checkpoints and download their files."""

import re
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response
from fastapi.responses import StreamingResponse

from normlab.answers import Checkpoint, Page
from normlab.errors import Conflict, NotFound
from normlab.records import StoredFile
from normlab.service.scores import recommended_first
from normlab.service.store import checkpoints as stored
from normlab.service.store.files import Storage
from normlab.web.dependencies import CurrentService, FoundRun, Reading
from normlab.web.problems import problems

router = APIRouter(prefix="/runs/{run_id}/checkpoints", tags=["Checkpoints"], responses=problems(NotFound))

BINARY = "application/octet-stream"


@router.get("")
def list_checkpoints(run: FoundRun, session: Reading) -> Page[Checkpoint]:
    rows = stored.list_checkpoints(session, run.id)
    items = [Checkpoint.model_validate(row) for row in rows]
    for item in items:
        item.recommended = item.ref == recommended_first(run, rows)[0].ref
    return Page(items=items)


@router.head("/{ref}/{file}", include_in_schema=False)
@router.get(
    "/{ref}/{file}",
    response_class=Response,
    responses={200: {"content": {BINARY: {}, "application/json": {}}}} | problems(Conflict),
)
def download_checkpoint_file(
    run: FoundRun,
    ref: Annotated[
        str, Path(description="`best`, `last`, `recalibrated`, `adapted` or a step.", examples=["best"])
    ],
    file: Annotated[str, Path(examples=["model.pt2", "model.safetensors", "model.json", "model.onnx"])],
    request: Request,
    session: Reading,
    service: CurrentService,
) -> Response:
    """Supports `Range` and `If-None-Match`. The ETag is the file's SHA-256."""
    checkpoint = stored.find_checkpoint(session, run.id, ref)
    found = next((each for each in checkpoint.files if each.name == file), None)
    if found is None:
        names = ", ".join(each.name for each in checkpoint.files)
        raise NotFound(
            f"This checkpoint has no {file!r}, only {names}. Exported models are written when a run "
            "succeeds, and model.onnx where the spec sets `checkpoints.onnx`."
        )

    etag = f'"{found.sha256}"'
    headers = {
        "ETag": etag,
        "Cache-Control": "private, no-cache",
        "Accept-Ranges": "bytes",
        "Content-Disposition": f'attachment; filename="run-{run.id}-{checkpoint.ref}-{found.name}"',
    }
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)

    key = f"{checkpoint.folder}/{found.name}"
    _require_whole(service.storage, key, found)
    is_same_file = request.headers.get("if-range", etag) == etag
    part = _requested_part(request.headers.get("range", ""), found.size) if is_same_file else None
    sent = part or range(found.size)
    headers["Content-Length"] = str(len(sent))
    if part:
        headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{found.size}"
    content = service.storage.read(key, sent.start, sent.stop) if request.method == "GET" else iter(())
    media_type = "application/json" if found.name.endswith(".json") else BINARY
    return StreamingResponse(content, 206 if part else 200, headers, media_type)


def _require_whole(storage: Storage, key: str, file: StoredFile) -> None:
    try:
        is_whole = storage.size(key) == file.size
    except FileNotFoundError:
        is_whole = False
    if not is_whole:
        raise Conflict(f"{file.name} is missing from storage or damaged. Restore it, or run the run again.")


def _requested_part(header: str, size: int) -> range | None:
    """The bytes that a `Range` header asks for. Any form but a single range gets the whole file."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", header)
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if first:
        part = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        part = range(max(size - int(last), 0), size)
    if not part:
        raise HTTPException(416, f"The file has {size:,} bytes.", {"Content-Range": f"bytes */{size}"})
    return part
