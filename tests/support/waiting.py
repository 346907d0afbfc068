"""Waiting for a state, not for a time. The deadlines only end a test that has already failed."""

import time

PATIENCE_SECONDS = 240


def eventually(probe, what, seconds=PATIENCE_SECONDS):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return value
