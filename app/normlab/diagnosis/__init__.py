"""Why a run is worse in eval mode, and what to do: pure functions over its stored measurements."""

from normlab.diagnosis.findings import Diagnosis, Finding, Health
from normlab.diagnosis.measurements import Accuracies, Measurements
from normlab.diagnosis.rules import diagnose

__all__ = ["Accuracies", "Diagnosis", "Finding", "Health", "Measurements", "diagnose"]
