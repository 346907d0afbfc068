"""What a supervisor and its child process say to each other: one JSON object a line."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from normlab.comparison.tuning.trials import TrialResult
from normlab.datasets.options import ReadingOptions
from normlab.diagnosis.measurements import Measurements
from normlab.limits import Limits
from normlab.records import (
    CheckpointRef,
    ConfusionMatrix,
    DeviceReport,
    ErrorCode,
    Evaluation,
    Jackknife,
    PredictionError,
    PredictionSummary,
    ResultFormat,
    Results,
    Scores,
)
from normlab.schema.events import ActivationsRecorded as ActivationsRecorded
from normlab.schema.events import Logged as Logged
from normlab.schema.events import Progress as Progress
from normlab.schema.events import Started as Started
from normlab.schema.events import StatisticsRecorded as StatisticsRecorded
from normlab.spec import Spec
from normlab.spec.architecture import Architecture


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class TrialOrders(Message):
    """A trial leaves no model, is not diagnosed, and never sees the test split."""

    completed_curves: list[list[float]] = Field(description="Of earlier trials, to be pruned against.")


class NodeOrders(Message):
    """Where the ranks of a run on several workers meet."""

    rank: int = Field(description="Of this node.")
    interface: str
    store_host: str
    store_port: int


class Train(Message):
    """Train one attempt at a run. All folders are local, and the supervisor removes them."""

    kind: Literal["train"] = "train"
    spec: Spec
    architecture: Architecture | None = Field(default=None, description="Of the spec's pretrained model.")
    first_weights: Path | None = Field(default=None, description="Its `start_from`, or else that model.")
    trial: TrialOrders | None = None
    dataset_folder: Path
    work_folder: Path
    resume_folder: Path | None
    gpus: list[int] = Field(description="One device index for each rank; empty on the CPU.")
    threads: int = Field(description="For each rank.")
    node: NodeOrders | None = None


class Follow(Message):
    """Take part in a run that another worker leads. Its outcome is `Stopped`, unless it fails."""

    kind: Literal["follow"] = "follow"
    train: Train


class TrainStack(Message):
    """Train these runs together. They have one device, and steps of one shape."""

    kind: Literal["stack"] = "stack"
    runs: list[Train]


class Predict(Message):
    """Predict for every row or image of a file. All paths are local, and the supervisor removes them."""

    kind: Literal["predict"] = "predict"
    weights: Path
    data: Path
    name: str = Field(description="What the user called the file.")
    options: ReadingOptions
    format: ResultFormat
    limits: Limits
    work_folder: Path
    gpu: int | None
    threads: int
    keep_model: bool = Field(default=False, description="For later jobs. Its path then names its content.")
    generates: bool = Field(default=False, description="Whether `data` is a `Generation` as JSON.")


class ExportOnnx(Message):
    kind: Literal["export"] = "export"
    weights: Path
    work_folder: Path


class Stop(Message):
    """Stop after the current step, save, and answer with `Stopped`. An idle process ignores it."""

    kind: Literal["stop"] = "stop"
    resumable: bool = Field(description="Whether to save the state for resuming as well as the weights.")
    member: int | None = Field(default=None, description="In a stack, the only run that is to stop.")


class Ready(Message):
    """The process is warm, and has checked its kernels on these devices."""

    kind: Literal["ready"] = "ready"
    devices: list[DeviceReport]


class CheckpointWritten(Message):
    """A complete folder of model files, which now belongs to the supervisor and replaces `refs`."""

    kind: Literal["checkpoint"] = "checkpoint"
    refs: list[CheckpointRef]
    step: int
    scores: Scores
    folder: Path


class StateSaved(Message):
    """A complete folder to resume from. All that was logged up to `step` has been sent before it."""

    kind: Literal["state"] = "state"
    step: int
    folder: Path


class Succeeded(Message):
    kind: Literal["succeeded"] = "succeeded"
    results: Results
    confusion_matrix: ConfusionMatrix | None
    evaluation: Evaluation
    measurements: Measurements
    jackknife: Jackknife | None = None


class TrialEnded(Message):
    kind: Literal["trial_ended"] = "trial_ended"
    result: TrialResult


class Failed(Message):
    kind: Literal["failed"] = "failed"
    code: ErrorCode
    message: str
    measurements: Measurements | None = None


class Stopped(Message):
    kind: Literal["stopped"] = "stopped"


class Waited(Message):
    kind: Literal["waited"] = "waited"
    share: float = Field(description="Of a recent step: what went to collectives.")


class RowsPredicted(Message):
    kind: Literal["rows"] = "rows"
    done: int
    total: int


class Predicted(Message):
    """`folder` holds the result as its only file, and now belongs to the supervisor."""

    kind: Literal["predicted"] = "predicted"
    summary: PredictionSummary
    folder: Path


class Exported(Message):
    """`folder` holds model.onnx as its only file, and now belongs to the supervisor."""

    kind: Literal["exported"] = "exported"
    folder: Path


class PredictionFailed(Message):
    kind: Literal["prediction_failed"] = "prediction_failed"
    error: PredictionError


JobCommand = Train | Follow | TrainStack | Predict | ExportOnnx
Command = JobCommand | Stop
Outcome = Succeeded | TrialEnded | Failed | Predicted | Exported | PredictionFailed | Stopped
"""A job's last event."""
Note = Started | Progress | StatisticsRecorded | ActivationsRecorded | Logged
"""A report that goes to the database alone."""
Report = Note | CheckpointWritten | StateSaved | Waited | RowsPredicted


class FromMember(Message):
    """An event of one of a stack's runs."""

    kind: Literal["member"] = "member"
    member: int
    event: Report | Outcome = Field(discriminator="kind")


class StackEnded(Message):
    """Each of its runs has sent its outcome."""

    kind: Literal["stack_ended"] = "stack_ended"


Event = Ready | Report | Outcome | FromMember | StackEnded

COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="kind")])
EVENTS: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
