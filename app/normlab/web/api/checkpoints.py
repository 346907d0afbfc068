"""Routes that list checkpoints and download their files."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from normlab.errors import Conflict, NotFound
from normlab.schema.answers import Checkpoint, Page
from normlab.service.scores import recommended_first
from normlab.service.store import checkpoints as stored
from normlab.web.api.files import BINARY, send_stored_file
from normlab.web.dependencies import CurrentService, FoundRun, Reading
from normlab.web.problems import problems

router = APIRouter(prefix="/runs/{run_id}/checkpoints", tags=["Checkpoints"], responses=problems(NotFound))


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
        str,
        Path(
            description="`recommended`, `best`, `last`, `recalibrated`, `adapted` or a step.",
            examples=["recommended"],
        ),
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
            "succeeds, and model.onnx on request: `normlab download RUN --onnx`."
        )

    return send_stored_file(
        request,
        service.storage,
        checkpoint.folder,
        found,
        save_as=f"run-{run.id}-{checkpoint.ref}-{found.name}",
        media_type="application/json" if found.name.endswith(".json") else BINARY,
        remedy="Restore it, or run the run again.",
    )
