"""What a wake-up sets off: claim jobs while they fit, until none is left."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from normlab.service.context import Service
from normlab.service.queue import claims
from normlab.service.queue.nodes import Team
from normlab.service.queue.stacks import claim_companions, is_hoarding
from normlab.service.store.database import OUTAGES, describe_outage
from normlab.service.store.tables import Export, Job, Prediction, Run, Seat
from normlab.spec.memory import PROCESS_BYTES
from normlab_workers.supervisor.attempt import Attempt, LeasedAttempt
from normlab_workers.supervisor.capacity import Allocation, Capacity
from normlab_workers.supervisor.export_attempt import ExportAttempt
from normlab_workers.supervisor.hosts import Host, OwnProcess
from normlab_workers.supervisor.nodes.address import NodeAddress
from normlab_workers.supervisor.nodes.gathering import Gathering
from normlab_workers.supervisor.nodes.node import Node
from normlab_workers.supervisor.pool import ProcessPool
from normlab_workers.supervisor.prediction_attempt import PredictionAttempt
from normlab_workers.supervisor.run_attempt import RunAttempt
from normlab_workers.supervisor.scripts.attempt import ScriptAttempt
from normlab_workers.supervisor.scripts.isolation import Sandbox
from normlab_workers.supervisor.stack import run_stack

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2

ATTEMPTS: dict[type[Job], Callable[[Service, Any, threading.Event], Attempt[Job]]] = {
    Prediction: PredictionAttempt,
    Export: ExportAttempt,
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
        sandbox: Sandbox | None,
        address: NodeAddress | None,
    ) -> None:
        """`reserved` has the process that stays warm for small predictions while the others train."""
        self.stopping = threading.Event()
        self._service = service
        self._name = name
        self._capacity = capacity
        self._pool = pool
        self._reserved = reserved
        self._scratch = scratch
        self._sandbox = sandbox
        queues = capacity.cpu_runs, capacity.gpu_runs
        self._gathering = Gathering(service, name, address, queues) if address else None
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
        try:
            team = self._gathering.next_team() if self._gathering else None
            if team and self._join(team):
                return True
        except OUTAGES as error:
            logger.debug("Cannot claim a job for now: %s", describe_outage(error))
            return False
        for queue, free in self._capacity.openings():
            if team and queue.table is Run:
                continue
            if jobs := self._claim(queue, free):
                allocation = self._capacity.allocate(queue, *jobs)
                # One for this job, and those that the memory left over has room for.
                self._pool.keep_at_most(1 + max(self._capacity.free_memory(), 0) // PROCESS_BYTES)
                threading.Thread(target=self._do, args=(jobs, allocation), name=jobs[0].log_label).start()
                return True
        return False

    def _join(self, team: Team) -> bool:
        """Take a seat, if this worker has room for its part."""
        assert self._gathering is not None
        run, capacity = team.run, self._capacity
        queue = capacity.gpu_runs if team.on_gpu else capacity.cpu_runs
        needed = run.ranks if team.on_gpu else min(team.threads * run.ranks, capacity.cores)
        if dict(capacity.openings()).get(queue, 0) < needed or capacity.free_memory() < run.host_memory(
            team.on_gpu
        ):
            return False
        if (taken := self._gathering.take_seat(team)) is None:
            return False
        run, seat, port = taken
        threading.Thread(target=self._take_part, args=(seat, port, capacity.allocate(queue, run))).start()
        return True

    def _take_part(self, seat: Seat, port: socket.socket, allocation: Allocation) -> None:
        assert self._gathering is not None
        try:
            if node := self._gathering.wait(seat, self.stopping):
                self._attempt(
                    node.run, OwnProcess(self._pool, self._capacity.guard, allocation), allocation, node
                )
        finally:
            port.close()
            self._capacity.release(allocation)
            self._job_ended.set()

    def _claim(self, queue: claims.JobQueue[Job], free: int) -> list[Job]:
        """One job, or a stack of runs."""
        database, memory = self._service.database, self._capacity.free_memory()
        seconds = self._service.settings.lease_seconds
        try:
            with database.reading() as session:
                if not claims.next_fits(session, queue, free, memory):
                    return []
            with database.writing() as session:
                job = claims.claim(session, queue, free, memory, self._name, seconds)
                if not isinstance(job, Run):
                    return [job] if job else []
                on_gpu = queue is self._capacity.gpu_runs
                return [job, *claim_companions(session, queue, job, on_gpu, memory, seconds)]
        except OUTAGES as error:
            logger.debug("Cannot claim a job for now: %s", describe_outage(error))
            return []

    def _do(self, jobs: list[Job], allocation: Allocation) -> None:
        pool = self._reserved if allocation.queue is claims.SMALL_PREDICTIONS else self._pool
        host = OwnProcess(pool, self._capacity.guard, allocation)
        try:
            if len(jobs) == 1:
                self._attempt(jobs[0], host, allocation)
            else:
                attempts = [partial(self._attempt, job, allocation=allocation) for job in jobs]
                run_stack(host, attempts, partial(self._is_hoarding, jobs, allocation, time.monotonic()))
        finally:
            self._capacity.release(allocation)
            self._job_ended.set()

    def _is_hoarding(self, jobs: list[Job], allocation: Allocation, began: float) -> bool:
        queue, stack = allocation.queue, [job for job in jobs if isinstance(job, Run)]
        has_place = queue in dict(self._capacity.openings())
        spare_memory = self._capacity.free_memory() if has_place else 0
        with suppress(*OUTAGES), self._service.database.reading() as session:
            return is_hoarding(
                session, queue, stack, bool(allocation.gpus), spare_memory, time.monotonic() - began
            )
        return False

    def _attempt(self, job: Job, host: Host, allocation: Allocation, node: Node | None = None) -> None:
        attempt: LeasedAttempt[Job]
        if isinstance(job, Run) and job.kind == "script":
            assert self._sandbox is not None, "only a worker with one claims scripts"
            attempt = ScriptAttempt(
                self._service, job, self.stopping, self._sandbox, self._capacity.guard, node
            )
        elif isinstance(job, Run):
            attempt = RunAttempt(self._service, job, self.stopping, node)
        else:
            attempt = ATTEMPTS[type(job)](self._service, job, self.stopping)
        attempt.run(host, allocation, self._scratch)
