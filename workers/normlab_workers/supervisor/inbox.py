"""Where a job's events wait until its attempt stores them."""

import queue
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from normlab_workers.protocol import Event, Note

# A job waits when this many events are unstored, as they are while the database is down.
BACKLOG = 1000


@dataclass(frozen=True)
class Exited:
    status: int

    def explain(self, work: str = "training", smaller: str = "batch or network") -> str:
        if self.status == -signal.SIGKILL:
            return (
                f"The {work} process was killed. The likely cause is that the machine ran out of memory: "
                f"try a smaller {smaller}."
            )
        if self.status < 0:
            return f"The {work} process died of a signal: {signal.strsignal(-self.status)}."
        return f"The {work} process exited with status {self.status}. The log has its last words."


class Inbox(queue.Queue[Event | Exited]):
    def batches(self, seconds: float) -> Iterator[list[Event | Exited]]:
        """Notes gather for up to `seconds`, to share a transaction. Any other event ends its batch."""
        began = due = time.monotonic()
        while True:
            batch = [self.get()]
            with suppress(queue.Empty):
                while isinstance(batch[-1], Note) and len(batch) < BACKLOG:
                    batch.append(self.get(timeout=max(due - time.monotonic(), 0)))
            now = time.monotonic()
            due = now + min(seconds, now - began)  # Someone is waiting for a job's first points.
            yield batch
