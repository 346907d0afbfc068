"""Why a model is worse in eval mode, and what to do: pure functions over its measurements."""

from normlab.diagnosis.findings import Diagnosis, Finding, Health, TrialScores
from normlab.diagnosis.measurements import Accuracies, Measurements
from normlab.diagnosis.spec_advice import diagnose

__all__ = ["Accuracies", "Diagnosis", "Finding", "Health", "Measurements", "TrialScores", "diagnose"]
