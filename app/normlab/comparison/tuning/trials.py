"""A trial: one try at a sweep point with one set of values."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, JsonValue

from normlab.records import Record, Status
from normlab.scores.metrics import LOSS, Metric

Values = dict[str, JsonValue]
"""One for each tuned path."""

RAN_TO_AN_END: tuple[Status, ...] = ("succeeded", "failed")


class TrialResult(Record):
    outcome: Literal["completed", "pruned", "diverged"]
    """`pruned` means stopped early, since it was far behind the trials before it."""
    score: float | None = None
    """Its best validation score. Null if it diverged, or had none that was a number."""
    loss: float | None = None
    """The validation loss at that score, which breaks ties."""
    curve: list[float] = Field(default_factory=list)
    """Its best score so far, at each point at which it could have been pruned."""


class Trial(Record):
    run_id: int
    """A trial is a run, with curves and a log, that the lists of runs leave out."""
    values: Values
    status: Status
    steps: int
    """How many it has trained for."""
    result: TrialResult | None
    """Null unless its status is succeeded, which it also is after a divergence."""

    @property
    def score(self) -> float | None:
        return self.result.score if self.result else None


def best_first(trials: Sequence[Trial], metric: Metric) -> list[Trial]:
    """Of those without a score, the one that lasted the longest comes first."""

    def order(trial: Trial) -> tuple[float, ...]:
        if trial.result is None or trial.score is None:
            return math.inf, math.inf, -trial.steps
        return metric.sort_key(trial.score), LOSS.sort_key(trial.result.loss), -trial.steps

    return sorted(trials, key=order)
