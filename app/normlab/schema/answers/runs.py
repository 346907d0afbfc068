"""A run, and what a tracked one is told of itself."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import AliasPath, Field, field_validator

from normlab.comparison.tuning.trials import TrialResult
from normlab.diagnosis import Health
from normlab.frames import Row, flatten, html_table
from normlab.records import (
    Backend,
    CheckpointRef,
    InterruptionCause,
    Record,
    Results,
    RunError,
    RunKind,
    Status,
    StopRequest,
)
from normlab.schema.answers.base import FromRow, fields_of
from normlab.schema.events import Provenance
from normlab.schema.tags import ADMIN
from normlab.scores.metrics import Metric

WAITING_FOR_TRIALS = "Waiting for the trials that tune its values."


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
        """A run without a dataset has NULL in its row, and "" in the API."""
        return dataset or ""

    def to_row(self) -> Row:
        """What a table of runs has of it, the most telling first."""
        return {
            **fields_of(self, "id", "name", "experiment_name", "status", "health"),
            "metric": self.metric.name if self.metric else None,
            "score": self.score,
            "seed": self.seed,
            **flatten(self.parameters, "parameters."),
            **flatten(self.tuned or {}, "tuned."),
            "tags": ", ".join(self.tags),
            **(flatten(self.results.model_dump(exclude_none=True)) if self.results else {}),
            **fields_of(self, "step", "total_steps", "experiment_id", "kind", "dataset", "device", "backend"),
            "error": self.error.message if self.error else None,
            "missing": " ".join(self.missing),
            **fields_of(self, "created_at", "started_at", "finished_at", "notes", "owner"),
        }

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        names = ("id", "name", "experiment_name", "status", "step", "parameters", "seed", "score", "health")
        return ((name, value) for name, value in fields_of(self, *names).items() if value is not None)

    def _repr_html_(self) -> str:
        return html_table([self.to_row()])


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
