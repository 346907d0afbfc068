"""An experiment, and what checking its spec gives."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import Field

from normlab.diagnosis import Health
from normlab.errors import Fault
from normlab.frames import Row, Tabular, flatten, html_table
from normlab.records import Record, RunKind, Status
from normlab.schema.answers.base import fields_of
from normlab.schema.answers.runs import Run
from normlab.schema.tags import ADMIN
from normlab.scores.metrics import Metric
from normlab.spec import LayerSummary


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
        return iter(fields_of(self, "id", "name", "status", "run_counts", "best_run_id", "health").items())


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
