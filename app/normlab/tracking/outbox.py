"""Takes events from the training loop at the cost of an append. One thread writes them, another sends."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from normlab.client.connection import Connection
from normlab.client.delivery import SEND_SECONDS, Delivery
from normlab.client.spool import Spool
from normlab.errors import Deleted, NormlabError, Unavailable
from normlab.records import Series
from normlab.schema.events import Progress, TrackedEvent

logger = logging.getLogger("normlab")

WRITE_SECONDS = 0.25
# How long the start waits for a first answer, and the end for a service that has stopped answering.
START_PATIENCE_SECONDS = 5
END_PATIENCE_SECONDS = 10


class Outbox:
    def __init__(self, spool: Spool, connection: Connection | None, total_steps: int | None) -> None:
        """Without a `connection`, it only writes."""
        self.spool = spool
        self._connection = connection
        self._delivery = Delivery(spool, connection) if connection else None
        self._total_steps = total_steps
        self._points: deque[tuple[str, int, float]] = deque()
        self._events: deque[Callable[[], TrackedEvent]] = deque()
        self._unwritten: list[bytes] = []
        self._step = 0
        self._first_progress: tuple[float, int] | None = None
        self._reported: dict[str, bool] = {}
        self._is_settled = False
        self._told: set[str] = set()
        self.is_deleted = False
        """Whether the run has been deleted on the service. Its records are then dropped."""
        self._closing, self._written, self._given_up = (threading.Event() for _ in range(3))
        self._writer = threading.Thread(target=self._keep_writing, name="normlab-writer", daemon=True)
        self._sender = threading.Thread(target=self._keep_sending, name="normlab-sender", daemon=True)

    @property
    def run_id(self) -> int | None:
        return self.spool.header.run_id if self.spool.header else None

    def open(self) -> Unavailable | None:
        """Raises if the service refuses the run. Returns why it cannot be reached, if so, and goes on."""
        outage = None
        if self._delivery:
            try:
                self._delivery.start(timeout=START_PATIENCE_SECONDS)
            except Unavailable as error:
                outage, self._reported["sending"] = error, True
            except NormlabError:
                self._release()
                raise
        self._writer.start()
        self._sender.start()
        return outage

    def add_point(self, name: str, step: int, value: float) -> None:
        self._points.append((name, step, value))

    def add_event(self, make: Callable[[], TrackedEvent]) -> None:
        """`make` is called on the writing thread."""
        self._events.append(make)

    def reach(self, step: int) -> None:
        self._step = max(self._step, step)

    def close(self) -> bool:
        """Whether the service has everything. It waits for as long as the sending gets on."""
        self._closing.set()
        self._writer.join()
        began = time.monotonic()
        try:
            while self._delivery and self._sender.is_alive():
                if time.monotonic() > max(began, self._delivery.last_progress) + END_PATIENCE_SECONDS:
                    break
                self._sender.join(0.1)
        finally:
            self._given_up.set()
            is_sent = self.is_deleted or (self.spool.is_empty() and not self._unwritten)
            self._release()
        return is_sent

    def _release(self) -> None:
        self.spool.close(discard=self.is_deleted)
        if self._connection:
            self._connection.close()

    def _keep_writing(self) -> None:
        written_step = 0
        while not self._written.is_set():
            is_last_turn = self._closing.wait(WRITE_SECONDS)
            # Counted before the points are taken, so that the run's end follows its last point.
            events = [self._events.popleft() for _ in range(len(self._events))]
            if self._points or self._step > written_step:
                progress = self._take_progress()
                written_step = progress.step
                self._unwritten.append(progress.model_dump_json().encode())
            for make in events:
                self._try("preparing", lambda: self._unwritten.append(make().model_dump_json().encode()))  # noqa: B023
            if self.is_deleted or (
                self._unwritten and self._try("writing", lambda: self.spool.append(self._unwritten))
            ):
                self._unwritten = []
            if is_last_turn:
                self._written.set()

    def _take_progress(self) -> Progress:
        step, series = self._step, dict[str, Series]()
        for name, at, value in (self._points.popleft() for _ in range(len(self._points))):
            if name not in series:
                series[name] = Series(steps=[], values=[])
            series[name].steps.append(at)
            series[name].values.append(value)
        return Progress(step=step, series=series, seconds_left=self._seconds_left(step))

    def _seconds_left(self, step: int) -> float | None:
        self._first_progress = self._first_progress or (time.monotonic(), step)
        began, first_step = self._first_progress
        if self._total_steps is None or not first_step < step <= self._total_steps:
            return None
        return min((time.monotonic() - began) / (step - first_step) * (self._total_steps - step), 1e9)

    def _keep_sending(self) -> None:
        while self._delivery and not self._given_up.is_set():
            is_last_turn = self._written.is_set()
            is_settled = self._try("sending", self._send) and self._is_settled
            # A service that has never answered is not being restarted, so the script need not wait for it.
            if self.is_deleted or (is_last_turn and (is_settled or self.run_id is None)):
                return
            (self._given_up if is_last_turn else self._written).wait(SEND_SECONDS)

    def _send(self) -> None:
        assert self._delivery is not None
        try:
            self._is_settled = self._delivery.send_waiting()
        except Deleted:
            self.is_deleted = True
            logger.warning(
                "normlab: run %s was deleted. Training goes on, and is no longer tracked.", self.run_id
            )
            return
        for reason in self._delivery.missing():
            # The cause follows a sentence that changes with each step.
            if (cause := reason.partition(" not stored. ")[2]) not in self._told:
                self._told.add(cause)
                logger.warning("normlab: %s Training goes on.", reason)

    def _try(self, activity: str, action: Callable[[], object]) -> bool:
        try:
            action()
        except Exception as error:  # Whatever it is, it must not end the thread.
            self._complain(activity, error)
            return False
        self._reported[activity] = False
        return True

    def _complain(self, activity: str, error: Exception) -> None:
        """Once for each outage."""
        if not self._reported.get(activity) and not self._given_up.is_set():
            self._reported[activity] = True
            logger.warning("normlab: trouble %s records, and training goes on. %s", activity, error)
