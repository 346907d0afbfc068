"""What is known about a run. The worker, the store and the API share these shapes."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Backend = Literal["cuda", "cpu", "reference"]
CheckpointRef = Literal["best", "last", "recalibrated"]
RunKind = Literal["trained", "tracked"]
Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
StopRequest = Literal["pause", "cancel"]
InterruptionCause = Literal["pause", "shutdown", "crash", "worker_lost"]
ErrorCode = Literal["diverged", "out_of_memory", "crashed", "internal"]

FINISHED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")


class Record(BaseModel):
    """JSON has no non-finite numbers, so they travel as "NaN", "Infinity" and "-Infinity"."""

    model_config = ConfigDict(ser_json_inf_nan="strings", use_attribute_docstrings=True)


class Series(Record):
    steps: list[int]
    values: list[float]


class LayerStatistics(Record):
    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    type: str
    channels: int
    series: dict[str, list[float]]
    """One row of each series: a value for each channel, or a few that sum the layer up."""


class Scores(Record):
    """What one checkpoint's weights score. Accuracies are fractions; null means not measured."""

    val_accuracy: float | None = None
    val_loss: float | None = None
    test_accuracy: float | None = None


class Results(Record):
    best_step: int
    val_accuracy: float
    val_loss: float
    test_accuracy: float
    samples_per_second: float
    """Over the training steps, with their data loading and logging."""


class ConfusionMatrix(Record):
    classes: list[str]
    counts: list[list[int]]
    """On the test split: a row for each true class and a column for each predicted one."""


class StoredFile(BaseModel, frozen=True):
    name: str
    size: int
    sha256: str


class RunError(Record):
    code: ErrorCode
    message: str


class DeviceReport(Record):
    device: str = Field(examples=["cpu", "cuda:0"])
    name: str
    backend: Backend
    """What runs the project's layers on this device."""
    problem: str | None = None
    """Why the project's kernels are not used here, if they failed their check."""
