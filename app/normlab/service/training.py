"""Trains the default model for a dataset, for a user who has written no spec."""

from typing import Any

from pydantic import Field

from normlab.schema.tags import Request
from normlab.service import experiments
from normlab.service.context import Service
from normlab.spec import Document, apply_patch
from normlab.spec.defaults import suited_to
from normlab.spec.document import clean_document
from normlab.spec.faults import parse_spec
from normlab.spec.writing import without_defaults

# The defaults of the rest follow from these.
_CHOICES = {"network", "network.preset", "network.layers", "network.pretrained"}


class TrainingRequest(Request):
    patch: dict[str, Any] = Field(default_factory=dict)
    """Changes to the spec that is chosen, such as {"training.epochs": 100}."""


def train(service: Service, dataset: str, request: TrainingRequest, *, idempotency_key: str | None) -> int:
    """Queue the run, and return its experiment's id."""
    with service.database.reading() as session:
        facts = experiments.data_facts(session, dataset)
    changes = dict(request.patch)
    if "training.optimizer.type" in changes:  # Another optimizer has other fields.
        changes["training.optimizer"] = changes.pop("training.optimizer.type")
    choices = {
        path: changes.pop(path)
        for path in request.patch
        if path.strip().lower().removesuffix(".type") in _CHOICES
    }
    document: Document = {"dataset": dataset, "network": {"preset": facts.usual_preset}}
    document = apply_patch(document, choices)
    spec = parse_spec(clean_document(document, service.settings))
    if spec.network.preset:  # Written out, so that a change to one of their fields keeps the others.
        spec = suited_to(spec, facts)
        network, optimizer = without_defaults(spec)["network"], without_defaults(spec.training.optimizer)
        document = apply_patch(document, {"network": network, "training.optimizer": optimizer})
    return experiments.submit(service, apply_patch(document, changes), idempotency_key=idempotency_key)
