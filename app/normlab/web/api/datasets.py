"""Routes for datasets."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import StreamingResponse

from normlab.datasets import export
from normlab.datasets.description import Dataset, Preview
from normlab.datasets.format import SplitName
from normlab.datasets.options import DatasetOptions
from normlab.errors import Conflict, Invalid, NotFound, TooLarge
from normlab.schema.answers import Page
from normlab.service import datasets, trash
from normlab.service.store.files import CHUNK_BYTES
from normlab.web.api.files import BINARY
from normlab.web.concurrency import limited
from normlab.web.dependencies import CurrentService, Limit, OriginFilter, PageToken, Reading
from normlab.web.problems import problems

router = APIRouter(prefix="/datasets", tags=["Datasets"])


class Upload(DatasetOptions):
    file: UploadFile | None = None
    """A table (CSV, TSV, Excel, Parquet, JSON, ARFF), text, a .ts, an .npz, or a zip of these or images."""
    like: str | None = None
    """In place of `file`: the dataset whose stored file is read again, with just the options given here."""
    name: str
    """What specs will call it."""


@router.post(
    "",
    status_code=201,
    responses=problems(NotFound, Conflict, TooLarge),
    dependencies=[limited("uploading")],
)
def add_dataset(
    upload: Annotated[Upload, Form(media_type="multipart/form-data")],
    service: CurrentService,
    request: Request,
    response: Response,
) -> Dataset:
    """Answers once the dataset is ready to train on, with the rows, columns and labels it understood."""
    options = DatasetOptions(**upload.model_dump(exclude={"file", "like", "name"}))
    if upload.file:
        content: Iterable[bytes] = iter(partial(upload.file.file.read, CHUNK_BYTES), b"")
    elif upload.like:
        content = datasets.stored_upload(service, upload.like)
    else:
        raise Invalid.at("file", "Choose a file to upload.")
    dataset = datasets.add(service, upload.name.strip(), content, options)
    response.headers["Location"] = request.app.url_path_for("get_dataset", name=quote(dataset.name))
    return dataset


@router.get("")
def list_datasets(
    session: Reading, origin: OriginFilter, limit: Limit = 100, page_token: PageToken = None
) -> Page[Dataset]:
    items, next_token = datasets.list_datasets(session, limit, page_token, origin)
    return Page(items=items, next_page_token=next_token)


@router.get("/{name}", responses=problems(NotFound))
def get_dataset(name: str, session: Reading) -> Dataset:
    return datasets.describe(datasets.find(session, name))


@router.get("/{name}/preview", responses=problems(NotFound, Conflict))
def preview_dataset(name: str, session: Reading, service: CurrentService) -> Preview:
    """A few images or rows, from each class or across the targets, as training sees them."""
    return datasets.read_preview(service, datasets.find(session, name))


@router.get(
    "/{name}/splits/{split}",
    response_class=StreamingResponse,
    responses={
        200: {"content": {"text/csv": {}, "text/plain": {}, BINARY: {}}},
        **problems(NotFound, Conflict),
    },
)
def download_split(name: str, split: SplitName, session: Reading, service: CurrentService) -> Response:
    """One split as a model gets it: a table or series as CSV, text as it is, and the rest as an .npz."""
    dataset = datasets.open_stored(service, datasets.find(session, name))
    suffix = dataset.manifest.export_suffix
    media_type = {"csv": "text/csv", "txt": "text/plain", "npz": BINARY}[suffix]
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(f'{name}-{split}.{suffix}')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(
        export.exported(dataset.manifest, getattr(dataset, split)), 200, headers, media_type
    )


@router.delete(
    "/{name}", status_code=204, responses=problems(NotFound, Conflict), dependencies=[limited("storing")]
)
def delete_dataset(name: str, service: CurrentService) -> None:
    """Move it to the trash. Refused while any run, finished or not, names the dataset."""
    trash.delete_named(service, "dataset", name)
