"""Waits for an experiment or a prediction to finish, also through a restart of the service."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from normlab.errors import Unavailable
from normlab.records import FINISHED
from normlab.schema.answers import Experiment, Prediction

Awaited = TypeVar("Awaited", Experiment, Prediction)

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.2, 2
OUTAGE_SECONDS = 30


def until_finished(
    ask: Callable[[], Awaited],
    name: str,
    timeout: float,
    on_update: Callable[[Awaited], None] | None,
    *,
    asking_waits: bool = False,
) -> Awaited:
    """With `asking_waits`, the service holds its answer back a while, and no pause is needed here."""
    began = time.monotonic()
    deadline, patience = began + timeout, -math.inf
    while True:
        asked, pauses = time.monotonic(), True
        try:
            answer = ask()
        except Unavailable:
            if asked > patience:
                raise
        else:
            patience, pauses = asked + OUTAGE_SECONDS, not asking_waits
            if on_update:
                on_update(answer)
            if answer.status in FINISHED:
                return answer
        if (now := time.monotonic()) >= deadline:
            raise TimeoutError(f"{name} has not finished after {timeout:g} seconds.")
        if pauses:
            # A long or large sweep is asked less often, to leave the service's cores to its runs.
            pause = max(SHORTEST_POLL_SECONDS, (now - began) / 5, 10 * (now - asked))
            time.sleep(min(pause, LONGEST_POLL_SECONDS, deadline - now))
