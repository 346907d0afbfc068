"""`normlab.diagnose` and `normlab.recalibrate`: the probes and the rules, on the user's own model."""

from normlab.checkup.calls import diagnose, recalibrate
from normlab.checkup.report import Report

__all__ = ["Report", "diagnose", "recalibrate"]
