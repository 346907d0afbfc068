"""The shapes of the API's answers, which a `Client` returns too. They need no server library."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import AliasPath, BaseModel, ConfigDict, Field, field_validator

from normlab.comparison.tuning.trials import TrialResult
from normlab.diagnosis import Health
from normlab.diagnosis.rules.stability import Activation
from normlab.errors import Fault, Invalid, NormlabError, TooLarge
from normlab.frames import Row, Tabular, flatten, html_table
from normlab.records import (
    Backend,
    CheckpointRef,
    DeviceReport,
    InterruptionCause,
    PredictionError,
    PredictionSummary,
    Record,
    ResultFormat,
    Results,
    RunError,
    RunKind,
    Scores,
    Series,
    Status,
    StopRequest,
    StoredFile,
)
from normlab.schema.events import Provenance
from normlab.schema.scripts import ScriptsFrom
from normlab.schema.tags import ADMIN
from normlab.scores.metrics import Metric
from normlab.spec import LayerSummary

Item = TypeVar("Item")

WAITING_FOR_TRIALS = "Waiting for the trials that tune its values."


class Page(Record, Generic[Item]):
    items: list[Item]
    next_page_token: str | None = None
    """Pass it as `page_token` for the next page. Null on the last one."""


class FromRow(Record):
    model_config = ConfigDict(from_attributes=True, validate_by_name=True)


def _fields(answer: BaseModel, *names: str) -> Row:
    return {name: getattr(answer, name) for name in names}


class Interruption(FromRow):
    attempt: int
    cause: InterruptionCause
    step: int
    """The last step that was reported before it."""
    resumed_from_step: int | None
    """Where the next attempt began. Null until one has."""
    at: datetime


class StartingPoint(FromRow):
    """The checkpoint that a run started from. Its own run may have been deleted since."""

    run_id: int
    ref: CheckpointRef
    step: int
    content_hash: str
    """SHA-256 of its model.safetensors."""


class Node(FromRow):
    rank: int
    worker: str
    waiting_share: float | None
    """Of a training step, lately: what its first rank spent in collectives. Null for a script and on GPUs."""


class Run(FromRow):
    id: int
    experiment_id: int
    experiment_name: str = Field(validation_alias=AliasPath("experiment", "name"))
    kind: RunKind = "trained"
    """Whether a worker trains a network, a worker runs a script, or its user trains it and has no `spec`."""
    name: str | None = None
    owner: str = ADMIN
    tags: list[str] = Field(default_factory=list)
    notes: str = ""
    status: Status
    stop_request: StopRequest | None
    """Set while a running run has been asked to stop, and has not yet."""
    waiting_for: str | None = None
    """Why a queued run cannot start, where it waits for trials or its owner's limit, or for a worker."""
    queue_place: int | None = None
    """While it waits for a device: 1 if it is next. Further back it is an estimate."""
    priority: int = 0
    attempt: int
    """Rises each time a worker claims the run."""
    step: int
    total_steps: int
    """0 while a tracked run that did not state it is running."""
    seconds_left: float | None
    resumed_from_step: int | None
    interruptions: list[Interruption]
    seed: int
    parameters: dict[str, Any]
    """This run's value of each swept path, or what a tracked run stated."""
    tuned: dict[str, Any] | None = None
    """Its value of each tuned path. Null unless its experiment tunes, and while it waits for its trials."""
    trial: int | None = None
    """Set if it is a trial: its number at its sweep point. A trial has no model, scores or diagnosis."""
    trial_result: TrialResult | None = None
    spec: dict[str, Any]
    """Complete, with one seed and no sweep. It can be submitted again."""
    dataset: str
    dataset_hash: str
    """The dataset's `content_hash`."""
    model: str | None = None
    """The pretrained model that its network is made from."""
    model_hash: str | None = None
    """That model's `content_hash`."""
    started_from: StartingPoint | None = None
    continued_by: list[int] = Field(default_factory=list)
    """The runs that started from one of its checkpoints."""
    reruns: list[int] = Field(default_factory=list)
    """The runs that were made by running it again."""
    published_as: list[str] = Field(default_factory=list)
    """The versions, such as `churn@2`, that are one of its checkpoints."""
    stack_size: int = 1
    """How many runs, itself included, began its latest attempt together in one process."""
    worker: str | None
    workers: list[Node] = Field(default_factory=list)
    """Those of its latest attempt, if it spans several. `worker` is the first."""
    device: str | None
    """Such as `cpu` or `cuda:0`. Several ranks' GPUs are joined by commas."""
    threads: int | None
    memory_bytes: int | None = None
    """An estimate of its peak, apart from what a GPU holds. Null where none was made."""
    backend: Backend | None
    """What really ran the project's layers. Null where the network has none."""
    versions: dict[str, str] | None
    """Of normlab and PyTorch, on the worker that trained it last. Of a script: of every package."""
    provenance: Provenance | None = None
    """Of a tracked run: its host, command line and git commit."""
    results: Results | None
    metric: Metric | None = None
    """What `score` measures."""
    score: float | None = None
    """What ranks it: its best checkpoint's validation score, or the best so far of a tracked run's series."""
    test_score: float | None = None
    health: Health | None
    """The worst finding of its diagnosis."""
    error: RunError | None
    missing: list[str] = Field(default_factory=list)
    """What a tracked run recorded that has not been stored, and why. Its curves and score may lack it."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    duration_seconds: float | None = None
    """Once it has finished: the time between those two, less what it spent paused or queued again."""

    @field_validator("dataset", mode="before")
    @classmethod
    def _never_null(cls, dataset: str | None) -> str:
        """So that a program that knows only trained runs can still read a list with tracked ones."""
        return dataset or ""

    def to_row(self) -> Row:
        """What a table of runs has of it, the most telling first."""
        return {
            **_fields(self, "id", "name", "experiment_name", "status", "health"),
            "metric": self.metric.name if self.metric else None,
            "score": self.score,
            "seed": self.seed,
            **flatten(self.parameters, "parameters."),
            **flatten(self.tuned or {}, "tuned."),
            "tags": ", ".join(self.tags),
            **(flatten(self.results.model_dump(exclude_none=True)) if self.results else {}),
            **_fields(self, "step", "total_steps", "experiment_id", "kind", "dataset", "device", "backend"),
            "error": self.error.message if self.error else None,
            "missing": " ".join(self.missing),
            **_fields(self, "created_at", "started_at", "finished_at", "notes", "owner"),
        }

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        names = ("id", "name", "experiment_name", "status", "step", "parameters", "seed", "score", "health")
        return ((name, value) for name, value in _fields(self, *names).items() if value is not None)

    def _repr_html_(self) -> str:
        return html_table([self.to_row()])


class ExperimentOverview(Record):
    id: int
    name: str
    owner: str = ADMIN
    kind: RunKind = "trained"
    tags: list[str] = Field(default_factory=list)
    notes: str = ""
    status: Status
    """The first of running, queued, paused, failed, cancelled and succeeded that any run has.

    It stays running for 30 seconds between one job and the next.
    """
    run_counts: dict[Status, int]
    trials: int = 0
    """How many its tuning has planned. They are no part of `run_counts`."""
    trials_ended: int = 0
    """Those that ran to their end, which a cancelled one did not."""
    progress: float
    """The fraction of its steps that need no more training."""
    datasets: list[str]
    best_run_id: int | None
    """The one with the best validation score."""
    metric: Metric | None = None
    """What its runs rank by."""
    best_score: float | None = None
    best_val_accuracy: float | None
    """The highest among its runs, whichever metric ranks them. Null for regression."""
    health: Health | None
    """The worst among its diagnosed runs."""
    origin_run_id: int | None
    """The run that this experiment runs again with a patch."""
    created_at: datetime

    def to_row(self) -> Row:
        row = flatten(self.model_dump(include=set(ExperimentOverview.model_fields)))
        row = {name: cell for name, cell in row.items() if not name.startswith("metric.")}
        row["metric"] = self.metric.name if self.metric else None
        return row | {"tags": ", ".join(self.tags), "datasets": ", ".join(self.datasets)}

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter(_fields(self, "id", "name", "status", "run_counts", "best_run_id", "health").items())


class Experiment(ExperimentOverview, Tabular):
    spec: dict[str, Any]
    """As submitted, with its defaults filled in."""
    warnings: list[Fault]
    runs: list[Run]

    def to_rows(self) -> list[Row]:
        return [run.to_row() for run in self.runs]

    def _repr_html_(self) -> str:
        return html_table(self.to_rows(), f"Experiment {self.id}, {self.name}: {self.status}")


class Validation(Record):
    spec: dict[str, Any]
    """With its defaults filled in."""
    runs: int
    """How many runs it expands into. The layers, parameter count and steps are those of the first."""
    trials: int = 0
    """How many trials come before them."""
    layers: list[LayerSummary]
    parameter_count: int
    total_steps: int
    memory_bytes: int
    """An estimate of the peak of the run that needs the most, apart from what a GPU holds."""
    warnings: list[Fault]


class Network(Record):
    layers: list[LayerSummary]
    parameter_count: int


class Metrics(Record):
    series: dict[str, Series]


class Curves(Record):
    runs: dict[int, dict[str, Series]]
    """Each run's series, by its id."""


class Receipt(Record):
    run_id: int
    experiment_id: int
    status: Status
    lease_seconds: float
    """How long the run may stay silent before it counts as failed."""
    missing: list[str] = Field(default_factory=list)
    """As the run last reported it."""
    skipped: dict[str, str] = Field(default_factory=dict)
    """The series of this request that were left out, each with the limit that it is past."""


class RecordedLayer(Record):
    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    type: str
    channels: int


class LayerHistory(Record, Tabular):
    steps: list[int]
    series: dict[str, list[list[float]]]
    """A row for each step and a column for each channel, or one for the layer. NaN where there is none."""
    true_mean: list[float] | None = None
    """Of each channel, measured on training data by the diagnosis. Null until there is one."""
    true_var: list[float] | None = None
    diagnosed_mean: list[float] | None = None
    """The running mean when the true one was measured. A tracked run may have trained on since."""
    diagnosed_var: list[float] | None = None

    def to_rows(self) -> list[Row]:
        """One for each step and channel. A value for the whole layer is repeated for every channel."""
        channels = max((len(rows[0]) for rows in self.series.values()), default=0)
        return [
            {"step": step, "channel": channel}
            | {name: rows[index][channel % len(rows[index])] for name, rows in self.series.items()}
            for index, step in enumerate(self.steps)
            for channel in range(channels)
        ]

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter({"steps": self.steps, "series": list(self.series)}.items())


class ActivationHistory(Record, Tabular):
    steps: list[int]
    series: dict[Activation, dict[str, list[float | None]]]
    """For each layer, in the order in which they run, a value for each step. Null where there is none."""

    def to_rows(self) -> list[Row]:
        """One for each step and layer."""
        layers = dict.fromkeys(layer for each in self.series.values() for layer in each)
        return [
            {"step": step, "layer": layer}
            | {name: each[layer][index] if layer in each else None for name, each in self.series.items()}
            for index, step in enumerate(self.steps)
            for layer in layers
        ]

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter({"steps": self.steps, "series": list(self.series)}.items())


class Checkpoint(FromRow):
    ref: CheckpointRef
    step: int
    scores: Scores
    files: list[StoredFile]
    recommended: bool = False
    """The one to take: `best`, unless the run has a problem that a better-scoring checkpoint repairs."""


class Prediction(FromRow):
    """A request to predict for new data, with its progress and its outcome."""

    id: int
    run_id: int
    owner: str = ADMIN
    ref: CheckpointRef
    step: int | None
    """Of the checkpoint's weights, once a worker has taken them."""
    name: str = Field(validation_alias="input_name")
    """Of the data."""
    format: ResultFormat
    status: Status
    """As a run's, but never `paused`."""
    stop_request: StopRequest | None
    waiting_for: str | None = None
    attempt: int
    worker: str | None
    device: str | None
    rows: int | None
    """Null until the data has been read."""
    rows_done: int
    summary: PredictionSummary | None
    result: StoredFile | None
    error: PredictionError | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = None
    """When it will be removed with its result. Null until it has finished."""


def error_of(error: PredictionError) -> NormlabError:
    """What `normlab.load(…).predict` would have raised."""
    if error.code == "invalid":
        return Invalid.at("file", error.message)
    return (TooLarge if error.code == "too_large" else NormlabError)(error.message)


class Worker(FromRow):
    name: str
    cores: int
    memory_bytes: int
    """What it shares among its jobs."""
    devices: list[DeviceReport]
    scripts_from: ScriptsFrom = "nobody"
    """Whose scripts it runs. `admins` means that it cannot run them as a separate user."""
    node_group: str | None = None
    """Only workers with the same one are joined for a run. Null if it has no address for its peers."""
    run_ids: list[int] = Field(default_factory=list)
    """The runs that it is training now."""
    started_at: datetime


class Workers(Page[Worker]):
    queued_runs: int


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Fault] = Field(default=[], description="For a 422: each fault, with its place.")
