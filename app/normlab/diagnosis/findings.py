"""The shape of a diagnosis."""

from typing import Literal

from pydantic import JsonValue, computed_field

from normlab.diagnosis.measurements import Accuracies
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
    # These show only while a model trains.
    "frozen_but_updating",
    "updated_without_training",
    "training_in_eval_mode",
    "updated_twice",
]
Severity = Literal["info", "warning", "error"]
Health = Literal["healthy", "warning", "error"]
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


class Diagnosis(Record):
    accuracy: Accuracies
    findings: list[Finding]
    """The root cause comes first."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def health(self) -> Health:
        """The worst severity; findings that only inform leave a run healthy."""
        severities = {finding.severity for finding in self.findings}
        return "error" if "error" in severities else "warning" if "warning" in severities else "healthy"
