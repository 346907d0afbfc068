"""The shapes of the API's answers, which a `Client` returns too. They need no server library."""

from normlab.schema.answers.base import FromRow, Page, Problem
from normlab.schema.answers.experiments import Experiment, ExperimentOverview, Validation
from normlab.schema.answers.predictions import Prediction, error_of
from normlab.schema.answers.results import (
    ActivationHistory,
    Checkpoint,
    Curves,
    LayerHistory,
    Metrics,
    Network,
    RecordedLayer,
)
from normlab.schema.answers.runs import WAITING_FOR_TRIALS, Interruption, Node, Receipt, Run, StartingPoint
from normlab.schema.answers.workers import Worker, Workers

__all__ = [
    "WAITING_FOR_TRIALS",
    "ActivationHistory",
    "Checkpoint",
    "Curves",
    "Experiment",
    "ExperimentOverview",
    "FromRow",
    "Interruption",
    "LayerHistory",
    "Metrics",
    "Network",
    "Node",
    "Page",
    "Prediction",
    "Problem",
    "Receipt",
    "RecordedLayer",
    "Run",
    "StartingPoint",
    "Validation",
    "Worker",
    "Workers",
    "error_of",
]
