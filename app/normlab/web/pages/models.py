"""The list of pretrained models with the upload form, and each model's own page."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from normlab.pretrained.description import Model
from normlab.schema.publishing import Publication
from normlab.service import models, publishing
from normlab.spec import DataFacts, NetworkPlan, plan_network
from normlab.spec.network import Network
from normlab.web.dependencies import Reading
from normlab.web.pages.lists import PAGE_SIZE
from normlab.web.pages.rendering import render

router = APIRouter(prefix="/models")

EXPERIMENTS_SHOWN = 20
_TWO_CLASSES = DataFacts(shape=(3, 1, 1), features=(3, 1, 1), classes=2, train_rows=0)


@dataclass(frozen=True)
class ModelsPage:
    models: list[Model]
    next_page_token: str | None
    published: list[Publication]


@dataclass(frozen=True)
class ModelPage:
    model: Model
    network: NetworkPlan
    """At its own image size, and with a head for two classes."""
    experiments: list[tuple[int, str]]
    """The id and name of the newest that use it."""


@router.get("")
def show_models(request: Request, session: Reading, page_token: str | None = None) -> Response:
    return render(
        request,
        "models.html",
        ModelsPage(
            *models.list_models(session, PAGE_SIZE, after=page_token), publishing.list_versions(session)
        ),
    )


@router.get("/{name}")
def show_model(name: str, request: Request, session: Reading) -> Response:
    row = models.find(session, name)
    network = plan_network(Network(pretrained=name), _TWO_CLASSES, architecture=row.architecture)
    page = ModelPage(
        models.describe(row), network, models.experiments_using(session, name, EXPERIMENTS_SHOWN)
    )
    return render(request, "model.html", page)
