"""The schema. A change here needs a migration; a test holds the two together."""

from normlab.service.store.tables.base import Job, Owned, Table, Trashable
from normlab.service.store.tables.inputs import Dataset, Model, RunSource, StartingPoint
from normlab.service.store.tables.nodes import Seat
from normlab.service.store.tables.outputs import (
    ActivationReading,
    Checkpoint,
    Export,
    LayerSnapshot,
    LogLine,
    MetricBlock,
    Prediction,
    Publication,
    ResumeState,
)
from normlab.service.store.tables.runs import (
    Experiment,
    ExperimentTag,
    Interruption,
    Run,
    RunTag,
    Tracking,
    TrackingKey,
)
from normlab.service.store.tables.scripts import Code, Output, Script
from normlab.service.store.tables.team import AuditEntry, Login, Token, User
from normlab.service.store.tables.upkeep import Discard, TrashEntry, Worker

__all__ = [
    "JOB_TABLES",
    "ActivationReading",
    "AuditEntry",
    "Checkpoint",
    "Code",
    "Dataset",
    "Discard",
    "Experiment",
    "ExperimentTag",
    "Export",
    "Interruption",
    "Job",
    "LayerSnapshot",
    "LogLine",
    "Login",
    "MetricBlock",
    "Model",
    "Output",
    "Owned",
    "Prediction",
    "Publication",
    "ResumeState",
    "Run",
    "RunSource",
    "RunTag",
    "Script",
    "Seat",
    "StartingPoint",
    "Table",
    "Token",
    "Tracking",
    "TrackingKey",
    "TrashEntry",
    "Trashable",
    "User",
    "Worker",
]

JOB_TABLES: tuple[type[Job], ...] = (Run, Prediction, Export)
