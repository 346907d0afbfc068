"""What a wake-up sets off: claim runs while they fit, until none is left."""

import logging
import threading
from pathlib import Path

from normlab.service.context import Service
from normlab.service.queue import claims
from normlab.service.store.database import OUTAGES, describe_outage
from normlab.service.store.tables import Run
from normlab_workers.supervisor.attempt import Attempt
from normlab_workers.supervisor.capacity import Capacity, Seat
from normlab_workers.supervisor.pool import ProcessPool

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class Dispatcher:
    def __init__(
        self, service: Service, name: str, capacity: Capacity, pool: ProcessPool, scratch: Path
    ) -> None:
        self.stopping = threading.Event()
        self._service = service
        self._name = name
        self._capacity = capacity
        self._pool = pool
        self._scratch = scratch
        self._seat_freed = threading.Event()

    def claim_runs(self) -> None:
        """Return once this worker trains nothing, and no run waits that it could take."""
        while True:
            self._seat_freed.clear()
            was_idle = self._capacity.is_idle
            if self._start_next_run():
                continue
            if was_idle:
                return
            self._seat_freed.wait(POLL_SECONDS)

    def _start_next_run(self) -> bool:
        if self.stopping.is_set():
            return False
        for lane, free in self._capacity.openings():
            if run := self._claim(lane, free):
                seat = self._capacity.seat(lane, run)
                threading.Thread(target=self._train, args=(run, seat), name=f"run-{run.id}").start()
                return True
        return False

    def _claim(self, lane: claims.Lane, free: int) -> Run | None:
        database = self._service.database
        try:
            with database.reading() as session:
                if not claims.next_fits(session, lane, free):
                    return None
            with database.writing() as session:
                return claims.claim(session, lane, free, self._name, self._service.settings.lease_seconds)
        except OUTAGES as error:
            logger.debug("Cannot claim a run for now: %s", describe_outage(error))
            return None

    def _train(self, run: Run, seat: Seat) -> None:
        try:
            Attempt(self._service, run, self.stopping).train(self._pool, seat.gpus, self._scratch)
        finally:
            self._capacity.release(seat)
            self._seat_freed.set()
