"""What a wake-up sets off: claim jobs while they fit, until none is left."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from normlab.service.context import Service
from normlab.service.queue import claims
from normlab.service.store.database import OUTAGES, describe_outage
from normlab.service.store.tables import Job, Prediction, Run
from normlab.spec.memory import PROCESS_BYTES
from normlab_workers.supervisor.attempt import Attempt
from normlab_workers.supervisor.capacity import Allocation, Capacity
from normlab_workers.supervisor.pool import ProcessPool
from normlab_workers.supervisor.prediction_attempt import PredictionAttempt
from normlab_workers.supervisor.run_attempt import RunAttempt

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2

ATTEMPTS: dict[type[Job], Callable[[Service, Any, threading.Event], Attempt[Job]]] = {
    Run: RunAttempt,
    Prediction: PredictionAttempt,
}


class Dispatcher:
    def __init__(
        self,
        service: Service,
        name: str,
        capacity: Capacity,
        pool: ProcessPool,
        reserved: ProcessPool,
        scratch: Path,
    ) -> None:
        """`reserved` has the process that stays warm for small predictions while the others train."""
        self.stopping = threading.Event()
        self._service = service
        self._name = name
        self._capacity = capacity
        self._pool = pool
        self._reserved = reserved
        self._scratch = scratch
        self._job_ended = threading.Event()

    def claim_jobs(self) -> None:
        """Return once this worker has no job, and none waits that it could take."""
        while True:
            self._job_ended.clear()
            was_idle = self._capacity.is_idle
            if self._start_next_job():
                continue
            if was_idle:
                return
            self._job_ended.wait(POLL_SECONDS)

    def _start_next_job(self) -> bool:
        if self.stopping.is_set():
            return False
        for queue, free in self._capacity.openings():
            if job := self._claim(queue, free):
                allocation = self._capacity.allocate(queue, job)
                # One for this job, and those that the memory left over has room for.
                self._pool.keep_at_most(1 + max(self._capacity.free_memory(), 0) // PROCESS_BYTES)
                threading.Thread(target=self._attempt, args=(job, allocation), name=job.log_label).start()
                return True
        return False

    def _claim(self, queue: claims.JobQueue[Job], free: int) -> Job | None:
        database, memory = self._service.database, self._capacity.free_memory()
        try:
            with database.reading() as session:
                if not claims.next_fits(session, queue, free, memory):
                    return None
            with database.writing() as session:
                return claims.claim(
                    session, queue, free, memory, self._name, self._service.settings.lease_seconds
                )
        except OUTAGES as error:
            logger.debug("Cannot claim a job for now: %s", describe_outage(error))
            return None

    def _attempt(self, job: Job, allocation: Allocation) -> None:
        pool = self._reserved if allocation.queue is claims.SMALL_PREDICTIONS else self._pool
        try:
            ATTEMPTS[type(job)](self._service, job, self.stopping).run(
                pool, allocation, self._capacity.guard, self._scratch
            )
        finally:
            self._capacity.release(allocation)
            self._job_ended.set()
