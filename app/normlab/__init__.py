"""Find the normalization that suits your data, and why a model fails in eval mode."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normlab.checkup import Report, diagnose, recalibrate
    from normlab.client import Client
    from normlab.tracking import track

__all__ = ["Client", "Report", "diagnose", "recalibrate", "track"]

_HOMES = {
    "Client": "client",
    "Report": "checkup",
    "diagnose": "checkup",
    "recalibrate": "checkup",
    "track": "tracking",
}


def __getattr__(name: str) -> Any:
    # Late, so that `normlab --help` and the service pay for neither the client nor torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
