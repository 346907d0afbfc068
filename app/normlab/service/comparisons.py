"""Compares the norms on a dataset, for a user who has written no spec."""

from typing import Any

from pydantic import Field, JsonValue

from normlab.errors import Fault, Invalid, NotFound
from normlab.schema.tags import Name, Request
from normlab.service import experiments, sources
from normlab.service.context import Service
from normlab.service.store.workers import list_workers
from normlab.spec import Document, label_value
from normlab.spec.base import Count
from normlab.spec.comparison import candidate_norms, comparison_spec
from normlab.spec.duration import core_seconds
from normlab.spec.network_plan import NORM_PLACE
from normlab.spec.patch import patch_experiment
from normlab.spec.sources import ModelFacts
from normlab.text import counted


class ComparisonRequest(Request):
    batch_sizes: list[Count] = Field(default_factory=list, max_length=20)
    """The norms are compared at each. By default 32, or 16 for text."""
    pretrained: Name | None = None
    """A stored model. The question is then what to make of its batch norms when fine-tuning it."""
    patch: dict[str, Any] = Field(default_factory=dict)
    """Changes to the spec that is chosen, such as {"training.steps": 5000}."""


def compare(
    service: Service, dataset: str, request: ComparisonRequest, *, idempotency_key: str | None
) -> int:
    """Queue the comparison, and return its experiment's id."""
    with service.database.reading() as session:
        facts = experiments.data_facts(session, dataset)
    model = _model(service, request.pretrained) if request.pretrained else None
    base = comparison_spec(dataset, facts, request.batch_sizes, request.pretrained, model)

    def spec_with(norms: list[JsonValue]) -> Document:
        return patch_experiment({**base, "sweep": {NORM_PLACE: norms, **base["sweep"]}}, request.patch)

    fitting, refusals = [], []
    for norm in candidate_norms(facts, model):
        try:
            experiments.plan(service, spec_with([norm]))
        except Invalid as refusal:
            refusals.append((norm, refusal))
        else:
            fitting.append(norm)
    if not fitting:
        raise refusals[-1][1]
    left_out = [
        Fault(place=NORM_PLACE, message=f"{label_value(norm)} is left out: {refusal.faults[0].message}")
        for norm, refusal in refusals
    ]
    document = spec_with(fitting)
    if "notes" not in document and (expectation := _expectation(service, document)):
        document["notes"] = expectation
    return experiments.submit(service, document, idempotency_key=idempotency_key, warnings=left_out)


def _expectation(service: Service, document: Document) -> str | None:
    """How long it will take, where that is long enough to matter and the workers have only CPUs."""
    with service.database.reading() as session:
        workers = list_workers(session)
    if not workers or any(worker.gpus for worker in workers):
        return None
    cores = sum(worker.cores for worker in workers)
    minutes = round(core_seconds(experiments.plan(service, document).runs) / cores / 60)
    if minutes < 2:
        return None
    return f"Expected to take about {minutes:,} minutes on {counted(cores, 'idle core')}."


def _model(service: Service, name: str) -> ModelFacts:
    try:
        model = sources.stored_weights(service).find_model(name)
    except NotFound as error:
        raise Invalid.at("pretrained", str(error)) from None
    if not any(layer.role == "batch_norm" for layer in model.architecture.layers):
        raise Invalid.at("pretrained", f"{name} has no batch norm to replace, so there is nothing to compare")
    return model
