"""Specs: their models, and the planning that turns a document into runs. Nothing here needs torch."""

from normlab.spec.base import Shape
from normlab.spec.document import Document, read_document
from normlab.spec.experiment import ExperimentPlan, RunPlan, plan_experiment
from normlab.spec.facts import DataFacts
from normlab.spec.model import Spec
from normlab.spec.network import Network
from normlab.spec.network_plan import LayerSummary, NetworkPlan, PlannedLayer, plan_network
from normlab.spec.patch import apply_patch
from normlab.spec.short_names import label_point, label_value
from normlab.spec.training import Training, steps_per_epoch, total_steps

__all__ = [
    "DataFacts",
    "Document",
    "ExperimentPlan",
    "LayerSummary",
    "Network",
    "NetworkPlan",
    "PlannedLayer",
    "RunPlan",
    "Shape",
    "Spec",
    "Training",
    "apply_patch",
    "label_point",
    "label_value",
    "plan_experiment",
    "plan_network",
    "read_document",
    "steps_per_epoch",
    "total_steps",
]
