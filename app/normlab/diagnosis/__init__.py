"""Why a model is worse in eval mode. Read in order: `sampling`, `measuring`, `rules`, `advice`, `report`."""

from normlab.diagnosis.advice.spec import diagnose
from normlab.diagnosis.findings import Diagnosis, Finding, Health, TrialScores
from normlab.diagnosis.measurements import Measurements

__all__ = ["Diagnosis", "Finding", "Health", "Measurements", "TrialScores", "diagnose"]
