"""The page that composes an experiment: a short form, the spec that it writes, and a check of that spec."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from sqlalchemy import select

from normlab.datasets.format import Manifest
from normlab.service import experiments
from normlab.service.cloning import clone_of_experiment, clone_of_run
from normlab.service.integrity import BUILT_IN
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.experiments import find_experiment
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Dataset, Experiment, Model
from normlab.spec import Document
from normlab.spec.writing import to_yaml
from normlab.web.concurrency import slot
from normlab.web.dependencies import CurrentService, Reading
from normlab.web.pages.preview import Preview, preview_of
from normlab.web.pages.recipe import PRETRAINED, Recipe, has_images
from normlab.web.pages.rendering import render
from normlab.web.pages.styles import NORMS

router = APIRouter(prefix="/experiments/new")

Original = Annotated[int | None, Query(ge=0, le=LARGEST_INTEGER)]


@dataclass(frozen=True)
class NewExperimentPage:
    recipe: Recipe
    datasets: dict[str, bool]
    """Whether each holds images."""
    lacks_images: bool
    """Whether a model is to be fine-tuned, and there are only the built-in digits."""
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
    dataset: str | None = None,
    model: str | None = None,
    run: Original = None,
    experiment: Original = None,
) -> Response:
    """With `run` or `experiment`, it starts from that one's spec."""
    stored = session.execute(select(Dataset.name, Dataset.manifest).order_by(Dataset.created_at)).all()
    datasets = {name: has_images(Manifest.model_validate(manifest).facts()) for name, manifest in stored}
    if dataset is None:
        own_images = [name for name, is_images in datasets.items() if is_images and name != BUILT_IN]
        dataset = own_images[-1] if model and own_images else BUILT_IN
    recipe = Recipe.suiting(dataset, experiments.data_facts(session, dataset), model)
    original = None
    if run is not None:
        found = find_run(session, run)
        original = _named_as_now(clone_of_run(found), found.experiment)
    elif experiment is not None:
        whole = find_experiment(session, experiment)
        original = _named_as_now(clone_of_experiment(whole), whole)
    text = to_yaml(original or recipe.to_document())
    networks = {"mlp": "MLP", "convnet": "ConvNet", "resnet": "ResNet"}
    networks |= {PRETRAINED + name: name for name in session.scalars(select(Model.name).order_by(Model.name))}
    page = NewExperimentPage(
        recipe=recipe,
        datasets=dict(sorted(datasets.items())),
        lacks_images=model is not None and dataset == BUILT_IN,
        networks=networks,
        norms=NORMS,
        is_clone=bool(original),
        text=text,
        preview=preview_of(service, text.encode()),
    )
    return render(request, "new_experiment.html", page)


def _named_as_now(clone: Document, experiment: Experiment) -> Document:
    """A spec keeps the name under which it was submitted."""
    if experiment.name == (experiment.spec.get("name") or experiment.spec["dataset"]):
        return clone
    return {"name": experiment.name} | {key: value for key, value in clone.items() if key != "name"}


@router.get("/spec")
def write_spec(recipe: Annotated[Recipe, Query()]) -> Response:
    return PlainTextResponse(to_yaml(recipe.to_document()), headers={"X-Content-Type-Options": "nosniff"})


@router.post("/preview")
async def preview_spec(request: Request, service: CurrentService) -> Response:
    """Answers 200 for a spec with faults too: while someone types, most specs have one."""
    content = await request.body()
    async with slot(request, "planning"):
        return await run_in_threadpool(lambda: render(request, "preview.html", preview_of(service, content)))
