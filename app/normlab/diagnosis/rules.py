"""From measurements to findings: the root cause first, and without its echoes."""

from collections.abc import Callable, Iterator

from normlab.diagnosis.batches import batch_too_small, batches_not_shuffled
from normlab.diagnosis.channels import dead_channels, variance_collapse
from normlab.diagnosis.divergence import diverged
from normlab.diagnosis.findings import Code, Diagnosis, Finding
from normlab.diagnosis.measurements import Measurements
from normlab.diagnosis.running import wrong_running_statistics
from normlab.diagnosis.shift import validation_shift
from normlab.spec import Spec

Rule = Callable[[Spec, Measurements], Finding | None]

# Each list has causes before their effects.
_AFTER_DIVERGENCE: list[Rule] = [variance_collapse, diverged]
_AFTER_TRAINING: list[Rule] = [
    batches_not_shuffled,
    variance_collapse,
    dead_channels,
    validation_shift,
    batch_too_small,
    wrong_running_statistics,
]

_ECHOES: dict[Code, set[Code]] = {
    "batches_not_shuffled": {"dead_channels", "batch_too_small", "stale_statistics", "noisy_statistics"},
    "variance_collapse": {"dead_channels", "stale_statistics", "noisy_statistics"},
    "dead_channels": {"batch_too_small", "stale_statistics", "noisy_statistics"},
    "batch_too_small": {"stale_statistics", "noisy_statistics"},
}


def diagnose(spec: Spec, measurements: Measurements) -> Diagnosis:
    """The measurements decide what is found. The spec only shapes the advice and the patch."""
    findings = sorted(_findings(spec, measurements), key=lambda finding: finding.severity == "info")
    return Diagnosis(accuracy=measurements.accuracy, findings=findings)


def _findings(spec: Spec, measurements: Measurements) -> Iterator[Finding]:
    explained: set[Code] = set()
    for rule in _AFTER_TRAINING if measurements.divergence is None else _AFTER_DIVERGENCE:
        finding = rule(spec, measurements)
        if finding is None or finding.code in explained:
            continue
        yield finding
        if finding.severity != "info":
            explained |= _ECHOES.get(finding.code, set())
