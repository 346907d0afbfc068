"""The shape of a diagnosis."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from pydantic import JsonValue, computed_field

from normlab.metrics import ACCURACY, Metric
from normlab.records import Record

Code = Literal[
    "stale_statistics",
    "noisy_statistics",
    "batch_too_small",
    "batches_not_shuffled",
    "validation_shift",
    "variance_collapse",
    "dead_channels",
    "diverged",
    "statistics_not_finite",
    "shared_layer",
    "random_in_eval",
    "batch_dependent",
    "padding_in_statistics",
    "did_not_learn",
    # These show only while a model trains.
    "frozen_but_updating",
    "updated_without_training",
    "training_in_eval_mode",
    "updated_twice",
    "growing_logits",
    "loss_spike",
]
Severity = Literal["info", "warning", "error"]
Health = Literal["healthy", "warning", "error"]
HEALTH_PRECEDENCE: tuple[Health, ...] = ("error", "warning", "healthy")


def worst_health(healths: Iterable[Health | None]) -> Health | None:
    return min(filter(None, healths), key=HEALTH_PRECEDENCE.index, default=None)


Patch = dict[str, JsonValue]


class Finding(Record):
    code: Code
    severity: Severity
    layer: str | None
    """Where it shows most, as the prefix of the layer's keys in a checkpoint."""
    message: str
    """What was measured, what it costs and what to do, in plain text."""
    evidence: dict[str, float]
    """The numbers behind it. Accuracies are fractions."""
    fix: Patch | None
    """A patch to rerun with; null where no change to the spec helps."""


class TrialScores(Record):
    """The model on the validation data, by the statistics that normalize. Null: not measured."""

    metric: Metric = ACCURACY
    running: float | None = None
    """With the running statistics: what eval mode scores."""
    precise: float | None = None
    """With statistics estimated afresh from the training data."""
    batch: float | None = None
    """With each batch's own statistics, as in train mode."""
    adapted: float | None = None
    """With statistics estimated from the validation data itself."""
    train: float | None = None
    """On the training data instead, with precise statistics."""
    samples: int = 0
    """How many validation samples were scored."""

    def labelled(self) -> list[tuple[str, str, float]]:
        """The name, description and value of each score that was measured."""
        values = ((name, label, getattr(self, name)) for name, label in _LABELS.items())
        return [(name, label, value) for name, label, value in values if value is not None]

    def share(self, value: float) -> float:
        """The length of a score's bar, from 0 to 1."""
        if not math.isfinite(value):
            return 0
        if self.metric.highest == 1:
            return max(value, 0)
        return abs(value) / (max(abs(each) for *_, each in self.labelled() if math.isfinite(each)) or 1)


_LABELS = {
    "running": "Running statistics (eval mode)",
    "precise": "Statistics measured afresh",
    "batch": "Each batch's own (train mode)",
    "adapted": "The validation data's own",
}


class Accuracies(Record):
    running: float | None = None


class Diagnosis(Record):
    accuracy: Accuracies = Accuracies()
    scores: TrialScores = TrialScores()
    summary: str = ""
    """What was measured and, where nothing is wrong with the statistics, what the scores do show."""
    findings: list[Finding]
    """The root cause comes first."""
    step: int | None = None
    """Of a tracked run: the step at which it was made. Null: unknown, or a trained run's final weights."""

    @property
    def weights(self) -> str:
        """Which weights were examined, in words."""
        return "final weights" if self.step is None else f"weights of step {self.step:,}"

    def after(self, noticed: Sequence[Finding]) -> Self:
        """With what was noticed in training first, since that causes what is measured afterwards."""
        codes = {finding.code for finding in noticed}
        measured = [finding for finding in self.findings if finding.code not in codes]
        return self.model_copy(update={"findings": [*noticed, *measured]})

    @computed_field  # type: ignore[prop-decorator]
    @property
    def health(self) -> Health:
        """The worst severity; findings that only inform leave a run healthy."""
        severities = {finding.severity for finding in self.findings}
        return "error" if "error" in severities else "warning" if "warning" in severities else "healthy"
