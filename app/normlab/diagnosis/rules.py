"""From measurements to findings: the root cause first, and without its echoes."""

from collections.abc import Callable

from normlab.diagnosis.batches import batch_too_small, batches_not_shuffled
from normlab.diagnosis.channels import dead_channels, variance_collapse
from normlab.diagnosis.divergence import diverged
from normlab.diagnosis.findings import Code, Diagnosis, Finding
from normlab.diagnosis.measurements import Measurements
from normlab.diagnosis.running import has_own_cause, wrong_running_statistics
from normlab.diagnosis.shift import validation_shift
from normlab.spec import Spec

Rule = Callable[[Spec, Measurements], Finding | None]

# Each list has causes before their effects.
_AFTER_DIVERGENCE: list[Rule] = [variance_collapse, diverged]
_AFTER_TRAINING: list[Rule] = [
    batches_not_shuffled,
    variance_collapse,
    batch_too_small,
    dead_channels,
    validation_shift,
    wrong_running_statistics,
]

_STATISTICS: set[Code] = {"stale_statistics", "noisy_statistics"}
_ECHOES: dict[Code, set[Code]] = {
    "batches_not_shuffled": {"dead_channels", "batch_too_small", *_STATISTICS},
    "variance_collapse": {"dead_channels", *_STATISTICS},
    "dead_channels": _STATISTICS,
    "batch_too_small": {"dead_channels", *_STATISTICS},
}
_BAD_BATCHES: set[Code] = {"batches_not_shuffled", "batch_too_small"}


def diagnose(spec: Spec, measurements: Measurements) -> Diagnosis:
    """The measurements decide what is found. The spec only shapes the advice and the patch."""
    findings = sorted(_findings(spec, measurements), key=lambda finding: finding.severity == "info")
    return Diagnosis(accuracy=measurements.accuracy, findings=findings)


def _findings(spec: Spec, measurements: Measurements) -> list[Finding]:
    findings: list[Finding] = []
    for rule in _AFTER_TRAINING if measurements.divergence is None else _AFTER_DIVERGENCE:
        finding = rule(spec, measurements)
        if finding is not None and not any(_explains(earlier, finding) for earlier in findings):
            findings.append(finding)
    return findings


def _explains(cause: Finding, effect: Finding) -> bool:
    if cause.severity == "info" or (cause.code in _BAD_BATCHES and has_own_cause(effect)):
        return False
    return effect.code in _ECHOES.get(cause.code, ())
