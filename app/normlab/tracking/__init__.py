"""Reports a run from the user's own training loop."""

from normlab.tracking.run import TrackedRun, TrackingWarning, track

__all__ = ["TrackedRun", "TrackingWarning", "track"]
