"""The page that composes an experiment: a short form, the spec that it writes, and a check of that spec."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import yaml
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel
from sqlalchemy import select

from normlab.errors import Fault, Invalid, TooLarge
from normlab.service import experiments
from normlab.service.context import Service
from normlab.service.store.columns import LARGEST_INTEGER
from normlab.service.store.experiments import find_experiment
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Dataset, Model
from normlab.spec import ExperimentPlan, Spec, read_document
from normlab.spec.writing import to_yaml, without_defaults
from normlab.web.dependencies import CurrentService, Reading
from normlab.web.pages.rendering import render
from normlab.web.pages.spec_text import line_of
from normlab.web.pages.styles import NORMS
from normlab.web.turns import turn

router = APIRouter(prefix="/experiments/new")

PRETRAINED = "pretrained:"

Original = Annotated[int | None, Query(ge=0, le=LARGEST_INTEGER)]


class Recipe(BaseModel):
    """The form as it was typed. What is wrong in it goes into the spec, whose check then says so."""

    name: str = ""
    dataset: str = "digits"
    preset: str = "mlp"
    """A preset's type, or `PRETRAINED` and the name of a model."""
    norms: list[str] = []
    batch_sizes: str = "8, 64"
    seeds: str = "0, 1, 2"
    steps: str = "500"

    def to_document(self) -> dict[str, Any]:
        model = self.preset.removeprefix(PRETRAINED) if self.preset.startswith(PRETRAINED) else None
        network: dict[str, Any] = {"pretrained": model} if model else {"preset": {"type": self.preset}}
        optimizer = {"type": "adamw", "lr": 0.0003} if model else {"type": "sgd", "lr": 0.02}
        training: dict[str, Any] = {"steps": _number(self.steps.replace(",", "").strip())}
        sweep: dict[str, Any] = {}

        norms: list[dict[str, Any]] = [{"type": norm} for norm in self.norms or ["none"]]
        if model and "batch_norm" in self.norms:
            norms.insert(1, {"type": "batch_norm", "frozen": True})
        if len(norms) > 1:
            sweep["network.norm"] = norms
        else:
            network["norm"] = norms[0]
        batch_sizes = _numbers(self.batch_sizes)
        if len(batch_sizes) > 1:
            sweep["training.batch_size"] = batch_sizes
        elif batch_sizes:
            training["batch_size"] = batch_sizes[0]

        document = {
            "name": self.name.strip(),
            "dataset": self.dataset,
            "network": network,
            "training": training | {"optimizer": optimizer},
            "seeds": _numbers(self.seeds),
            "sweep": sweep,
        }
        return {key: value for key, value in document.items() if value}


def _number(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else text


def _numbers(text: str) -> list[int | str]:
    return [_number(word) for word in re.findall(r"[^\s,;]+", text)]


@dataclass(frozen=True)
class Remark:
    fault: Fault
    line: int | None


@dataclass(frozen=True)
class Preview:
    plan: ExperimentPlan | None
    errors: list[Remark] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)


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
    recipe = Recipe(dataset=dataset, norms=list(NORMS[:3]))
    if model is not None:
        recipe = Recipe(
            dataset=dataset, preset=PRETRAINED + model, norms=["batch_norm"], batch_sizes="8, 32", steps="100"
        )
    original = None
    if run is not None:
        original = find_run(session, run).spec
    elif experiment is not None:
        original = find_experiment(session, experiment).spec
    text = to_yaml(without_defaults(Spec.model_validate(original)) if original else recipe.to_document())
    datasets = list(session.scalars(select(Dataset.name).order_by(Dataset.name)))
    networks = {"mlp": "MLP", "convnet": "ConvNet", "resnet": "ResNet"}
    networks |= {PRETRAINED + name: name for name in session.scalars(select(Model.name).order_by(Model.name))}
    page = NewExperimentPage(
        recipe, datasets, networks, NORMS, bool(original), text, _check(service, text.encode())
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
        return await run_in_threadpool(lambda: render(request, "preview.html", _check(service, content)))


def _check(service: Service, content: bytes) -> Preview:
    try:
        document = read_document(content, service.settings)
    except (Invalid, TooLarge) as error:
        named = re.match(r"line ([0-9]+)", str(error))
        return Preview(None, [Remark(Fault(place="", message=str(error)), int(named[1]) if named else None)])
    try:
        plan = experiments.plan(service, document)
    except Invalid as error:
        return Preview(None, errors=_located(error.faults, content))
    return Preview(plan, warnings=_located(plan.warnings, content))


def _located(faults: list[Fault], content: bytes) -> list[Remark]:
    root = None
    with suppress(yaml.YAMLError):  # JSON that is indented with tabs is not YAML.
        root = yaml.compose(content, yaml.CSafeLoader) if faults else None
    return [Remark(fault, _line(fault.place, root) if root else None) for fault in faults]


def _line(place: str, root: yaml.Node) -> int | None:
    """A swept or tuned value stands under `sweep` or `tune`, not at the place that it is assigned to."""
    for key in ("sweep", "tune"):
        if (line := line_of(f"{key}.{place}", root)) != line_of(key, root):
            return line
    return line_of(place, root)
