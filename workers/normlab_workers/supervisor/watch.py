"""Keeps an attempt's lease alive, and stops its work when a user, a shutdown or a lost lease says so."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from normlab.service.queue.leases import Lease, LeaseLost
from normlab.service.store.database import OUTAGES, Database
from normlab.service.store.tables import Job
from normlab_workers.protocol import Stop
from normlab_workers.supervisor.process import Stoppable

Reason = Literal["cancel", "pause", "shutdown", "lease_lost", "peer"]

POLL_SECONDS_WHILE_STOPPING = 0.05
# How long a job gets to stop by itself before it is killed. A pause never gives up a step.
GRACE_SECONDS: dict[Reason, float] = {
    "cancel": 1.3,
    "pause": float("inf"),
    "shutdown": 45,
    "lease_lost": 0,
    "peer": 1,
}


class Watch:
    def __init__(self, database: Database, lease: Lease[Job], worker_stopping: threading.Event) -> None:
        self.reason: Reason | None = None
        self.out_of_time = threading.Event()
        self._database = database
        self._lease = lease
        self._worker_stopping = worker_stopping
        self._deadline = float("inf")
        self._renewed_at = time.monotonic()
        self._process: Stoppable | None = None
        self._has_asked = False
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, poll_seconds: float) -> Iterator[None]:
        done = threading.Event()

        def loop() -> None:
            while not done.wait(
                POLL_SECONDS_WHILE_STOPPING if self.reason else min(poll_seconds, self._lease.seconds / 4)
            ):
                self.stop(*self._reasons_to_stop())

        threading.Thread(target=loop, name=f"watch {self._lease.job.log_label}", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    @contextmanager
    def steering(self, process: Stoppable) -> Iterator[None]:
        """Outside this block the process may be at another job, and must be left alone."""
        self._process = process
        try:
            yield
        finally:
            with self._lock:
                self._process = None

    def lease_end(self) -> float:
        """On the monotonic clock: a little before another worker could be given the job."""
        return self._renewed_at + 0.95 * self._lease.seconds

    def stop(self, *reasons: Reason) -> None:
        """Acts on these and on the earlier ones. Any thread may call it."""
        for reason in reasons:
            self.reason = self.reason or reason
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS[reason])
        if time.monotonic() >= self._deadline:
            self.out_of_time.set()

        with self._lock:
            if self._process is None or self.reason is None:
                return
            if self.out_of_time.is_set():
                self._process.kill()
            elif not self._has_asked and self.reason != "peer":  # Its ranks could not save without that one.
                self._has_asked = True
                self._process.send(Stop(resumable=self.reason != "cancel"))

    def _reasons_to_stop(self) -> list[Reason]:
        reasons: list[Reason] = ["shutdown"] if self._worker_stopping.is_set() else []
        try:
            with suppress(*OUTAGES):  # Go on: no write gets past a lease that was lost meanwhile.
                with self._database.reading() as session:
                    request = self._lease.stop_request(session)
                reasons = [request, *reasons] if request else reasons
                self._renew_if_due()
        except LeaseLost:
            return ["lease_lost"]
        return reasons

    def _renew_if_due(self) -> None:
        if (asked_at := time.monotonic()) - self._renewed_at > self._lease.seconds / 4:
            with self._database.writing() as session:
                self._lease.hold(session)
            self._renewed_at = asked_at
