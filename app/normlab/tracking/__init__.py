"""Reports a run from the user's own training loop."""

from normlab.tracking.run import TrackedRun
from normlab.tracking.start import track
from normlab.tracking.warning import TrackingWarning

__all__ = ["TrackedRun", "TrackingWarning", "track"]
