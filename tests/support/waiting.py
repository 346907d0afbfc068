"""Waiting for a state, not for a time. The deadlines only end a test that has already failed."""

import time

PATIENCE_SECONDS = 600


def eventually(probe, what, seconds=PATIENCE_SECONDS):
    """The first true value of `probe()`."""
    began = time.monotonic()
    while not (value := probe()):
        waited = time.monotonic() - began
        assert waited < seconds, f"Gave up waiting for {what() if callable(what) else what}"
        # Asking costs the service CPU time, which a long wait needs for what it is waiting for.
        time.sleep(min(0.05 + waited / 20, 0.5))
    return value
