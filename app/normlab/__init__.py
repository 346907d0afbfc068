"""Find the normalization that suits your data, and why a model fails in eval mode."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normlab.client import Client
    from normlab.diagnosis.library import diagnose, recalibrate
    from normlab.diagnosis.report.report import Report
    from normlab.tracking import track
    from normlab_workers.models.predictor import Predictor, load

__all__ = ["Client", "Predictor", "Report", "diagnose", "load", "recalibrate", "track"]

_HOMES = {
    "Client": "normlab.client",
    "Predictor": "normlab_workers.models.predictor",
    "Report": "normlab.diagnosis.report.report",
    "diagnose": "normlab.diagnosis.library",
    "load": "normlab_workers.models.predictor",
    "recalibrate": "normlab.diagnosis.library",
    "track": "normlab.tracking",
}


def __getattr__(name: str) -> Any:
    # Late, so that `normlab --help` and the service pay for neither the client nor torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
