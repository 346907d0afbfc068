"""The page that composes an experiment: a short form, the spec that it writes, and a check of that spec."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from sqlalchemy import select

from normlab.service import experiments
from normlab.service.cloning import clone_of_experiment, clone_of_run
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.experiments import find_experiment
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Dataset, Model
from normlab.spec.writing import to_yaml
from normlab.web.dependencies import CurrentService, Reading
from normlab.web.pages.preview import Preview, preview_of
from normlab.web.pages.recipe import PRETRAINED, Recipe
from normlab.web.pages.rendering import render
from normlab.web.pages.styles import NORMS
from normlab.web.turns import turn

router = APIRouter(prefix="/experiments/new")

Original = Annotated[int | None, Query(ge=0, le=LARGEST_INTEGER)]


@dataclass(frozen=True)
class NewExperimentPage:
    recipe: Recipe
    datasets: list[str]
    networks: dict[str, str]
    """The label of each choice for `Recipe.preset`."""
    norms: tuple[str, ...]
    is_clone: bool
    text: str
    preview: Preview


@router.get("")
def show_new_experiment(
    request: Request,
    service: CurrentService,
    session: Reading,
    dataset: str = "digits",
    model: str | None = None,
    run: Original = None,
    experiment: Original = None,
) -> Response:
    """With `run` or `experiment`, it starts from that one's spec."""
    recipe = Recipe.suiting(dataset, experiments.data_facts(session, dataset), model)
    original = None
    if run is not None:
        original = clone_of_run(find_run(session, run))
    elif experiment is not None:
        original = clone_of_experiment(find_experiment(session, experiment))
    text = to_yaml(original or recipe.to_document())
    datasets = list(session.scalars(select(Dataset.name).order_by(Dataset.name)))
    networks = {"mlp": "MLP", "convnet": "ConvNet", "resnet": "ResNet"}
    networks |= {PRETRAINED + name: name for name in session.scalars(select(Model.name).order_by(Model.name))}
    page = NewExperimentPage(
        recipe, datasets, networks, NORMS, bool(original), text, preview_of(service, text.encode())
    )
    return render(request, "new_experiment.html", page)


@router.get("/spec")
def write_spec(recipe: Annotated[Recipe, Query()]) -> Response:
    return PlainTextResponse(to_yaml(recipe.to_document()), headers={"X-Content-Type-Options": "nosniff"})


@router.post("/preview")
async def preview_spec(request: Request, service: CurrentService) -> Response:
    """Answers 200 for a spec with faults too: while someone types, most specs have one."""
    content = await request.body()
    async with turn(request, "planning"):
        return await run_in_threadpool(lambda: render(request, "preview.html", preview_of(service, content)))
