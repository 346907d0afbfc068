"""The shape of a diagnosis."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from pydantic import JsonValue, computed_field

from normlab.diagnosis.measurements import Code as Code
from normlab.diagnosis.measurements import HalfPrecision
from normlab.records import Record
from normlab.scores.metrics import ACCURACY, Metric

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
    """The model on the validation data, in each way that it was tried. Null: not measured."""

    metric: Metric = ACCURACY
    running: float | None = None
    """In eval mode, with the running statistics, on the batches that the loader gives."""
    train_mode: float | None = None
    """With every module in train mode, dropout included."""
    precise: float | None = None
    """With statistics estimated afresh from the training data."""
    batch: float | None = None
    """With each batch's own statistics, as in train mode."""
    adapted: float | None = None
    """With statistics estimated from the validation data itself."""
    train: float | None = None
    """On the training data instead, with precise statistics."""
    baseline: float | None = None
    """Of the commonest class or the mean, in place of the model."""
    dtype: HalfPrecision | None = None
    """The half precision that was tried. These three scores come after the cure of any other fault."""
    float32: float | None = None
    half: float | None = None
    mixed: float | None = None
    """In half precision, with the layers that need it kept in float32."""
    samples: int = 0
    """How many validation samples were scored."""

    def labelled(self) -> list[tuple[str, str, float]]:
        """The name, description and value of each score that was measured."""
        values = ((name, label.format(self.dtype), getattr(self, name)) for name, label in _LABELS.items())
        return [(name, label, value) for name, label, value in values if value is not None]

    def share(self, value: float) -> float:
        """The length of a score's bar, from 0 to 1."""
        if not math.isfinite(value):
            return 0
        if self.metric.highest == 1:
            return max(value, 0)
        return abs(value) / (max(abs(each) for *_, each in self.labelled() if math.isfinite(each)) or 1)


_LABELS = {
    "running": "Eval mode",
    "train_mode": "Train mode",
    "precise": "With statistics measured afresh",
    "batch": "With each batch's own statistics",
    "adapted": "With the validation data's own",
    "float32": "In float32",
    "half": "In {}",
    "mixed": "In {}, some layers in float32",
    "baseline": "A constant answer",
}


class Diagnosis(Record):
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
