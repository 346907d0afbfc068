"""What a `Client` returns: the API's own models."""

from normlab.api.checkpoints import Checkpoint
from normlab.api.experiments import Validation
from normlab.api.results import LayerStatistics, Metrics
from normlab.api.schemas import Experiment, Page, Run
from normlab.api.workers import Workers
from normlab.datasets.description import Dataset
from normlab.diagnosis import Diagnosis
from normlab.records import ConfusionMatrix, Series
from normlab.store.experiments import ExperimentOverview
from normlab.store.statistics import RecordedLayer
from normlab.summary import Summary

__all__ = [
    "Checkpoint",
    "ConfusionMatrix",
    "Dataset",
    "Diagnosis",
    "Experiment",
    "ExperimentOverview",
    "LayerStatistics",
    "Metrics",
    "Page",
    "RecordedLayer",
    "Run",
    "Series",
    "Summary",
    "Validation",
    "Workers",
]
