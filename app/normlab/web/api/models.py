"""Routes for pretrained models."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Form, Request, Response, UploadFile
from pydantic import ValidationError

from normlab.errors import Conflict, Invalid, NotFound, TooLarge
from normlab.pretrained.description import Model, ModelOptions
from normlab.schema.answers import Page
from normlab.service import models, trash
from normlab.spec.architecture import Architecture
from normlab.web.concurrency import limited
from normlab.web.dependencies import CurrentService, Limit, OriginFilter, PageToken, Reading
from normlab.web.problems import problems

router = APIRouter(prefix="/models", tags=["Models"])


class ModelUpload(ModelOptions):
    file: UploadFile
    """The weights under timm's keys, in the safetensors format. The head may be missing, or of any size."""
    name: str
    """What specs will call it."""
    trace: str | None = None
    """What normlab's client has learned by running the architecture. With it, the API needs no timm."""


@router.post("", status_code=201, responses=problems(Conflict, TooLarge), dependencies=[limited("uploading")])
def add_model(
    upload: Annotated[ModelUpload, Form(media_type="multipart/form-data")],
    service: CurrentService,
    request: Request,
    response: Response,
) -> Model:
    """Refused, with the keys at fault, if the file does not fit the architecture."""
    model = models.add(service, upload.name.strip(), upload.file.file, _description(upload))
    response.headers["Location"] = request.app.url_path_for("get_model", name=quote(model.name))
    return model


@router.get("")
def list_models(
    session: Reading, origin: OriginFilter, limit: Limit = 100, page_token: PageToken = None
) -> Page[Model]:
    items, next_token = models.list_models(session, limit, page_token, origin)
    return Page(items=items, next_page_token=next_token)


@router.get("/{name}", responses=problems(NotFound))
def get_model(name: str, session: Reading) -> Model:
    return models.describe(models.find(session, name))


@router.delete(
    "/{name}", status_code=204, responses=problems(NotFound, Conflict), dependencies=[limited("storing")]
)
def delete_model(name: str, service: CurrentService) -> None:
    """Move it to the trash. Refused while any run, finished or not, names the model."""
    trash.delete_named(service, "model", name)


def _description(upload: ModelUpload) -> ModelOptions | Architecture:
    if upload.trace is None:
        return ModelOptions(**upload.model_dump(include=set(ModelOptions.model_fields)))
    try:
        traced = Architecture.model_validate_json(upload.trace)
    except ValidationError:
        raise Invalid.at("trace", "cannot be read; use the same version of normlab as the service") from None
    if traced.name != upload.architecture:
        raise Invalid.at("trace", f"is of {traced.name}, and not of {upload.architecture}")
    return traced
