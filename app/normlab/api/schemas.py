"""The shapes of the API's answers."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Generic, Self, TypeVar

from pydantic import AliasPath, ConfigDict, Field
from sqlalchemy.orm import Session

from normlab.diagnosis import Health
from normlab.errors import Fault
from normlab.records import Backend, Record, Results, RunError
from normlab.store import tables
from normlab.store.experiments import ExperimentOverview
from normlab.store.tables import InterruptionCause, Status, StopRequest
from normlab.store.workers import list_workers

Item = TypeVar("Item")


class Page(Record, Generic[Item]):
    items: list[Item]
    next_page_token: str | None = None
    """Pass it as `page_token` for the next page. Null on the last one."""


class FromRow(Record):
    model_config = ConfigDict(from_attributes=True, validate_by_name=True)


class Interruption(FromRow):
    attempt: int
    cause: InterruptionCause
    step: int
    """The last step that was reported before it."""
    resumed_from_step: int | None
    """Where the next attempt began. Null until one has."""
    at: datetime


class Run(FromRow):
    id: int
    experiment_id: int
    experiment_name: str = Field(validation_alias=AliasPath("experiment", "name"))
    status: Status
    stop_request: StopRequest | None
    """Set while a running run has been asked to stop, and has not yet."""
    waiting_for: str | None = None
    """Why a queued run cannot start, where no worker that is alive could take it."""
    attempt: int
    """Rises each time a worker claims the run."""
    step: int
    total_steps: int
    seconds_left: float | None
    resumed_from_step: int | None
    interruptions: list[Interruption]
    seed: int
    parameters: dict[str, Any]
    """This run's value of each swept path."""
    spec: dict[str, Any]
    """Complete, with one seed and no sweep. It can be submitted again."""
    dataset: str
    dataset_hash: str
    worker: str | None
    device: str | None
    threads: int | None
    backend: Backend | None
    """What really ran the project's layers. Null where the network has none."""
    results: Results | None
    health: Health | None
    """The worst finding of its diagnosis."""
    error: RunError | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def all_of(cls, session: Session, rows: Sequence[tables.Run]) -> list[Self]:
        any_queued = any(row.status == "queued" for row in rows)
        gpu_counts = [worker.gpus for worker in list_workers(session)] if any_queued else []
        runs = [cls.model_validate(row) for row in rows]
        for run, row in zip(runs, rows, strict=True):
            run.waiting_for = _waiting_for(row, gpu_counts)
        return runs

    @classmethod
    def of(cls, session: Session, row: tables.Run) -> Self:
        return cls.all_of(session, [row])[0]


def _waiting_for(run: tables.Run, gpu_counts: Sequence[int]) -> str | None:
    if run.status != "queued":
        return None
    if run.wanted_device == "cuda" and run.ranks > (most := max(gpu_counts, default=0)):
        wanted = "a GPU" if run.ranks == 1 else f"{run.ranks} GPUs"
        available = f"the most that one has is {most}" if most else "none that is running has one"
        return f"Waiting for a worker with {wanted}: {available}."
    return None if gpu_counts else "Waiting for a worker: none is running, or the first is still warming up."


class Experiment(ExperimentOverview):
    spec: dict[str, Any]
    """As submitted, with its defaults filled in."""
    warnings: list[Fault]
    runs: list[Run]

    @classmethod
    def with_runs(cls, session: Session, row: tables.Experiment) -> Self:
        return cls.of(row, spec=row.spec, warnings=row.warnings, runs=Run.all_of(session, row.runs))
