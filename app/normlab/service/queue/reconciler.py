"""Requeues lost jobs, wakes workers while jobs wait, and removes the files that nothing needs any more.

The API and every worker run one. It is the only sender of wake-ups, so no request waits for the broker,
and a message that is lost is sent again a moment later.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from normlab.service.queue import leases, nodes
from normlab.service.queue.claims import any_waits
from normlab.service.scratch import remove_orphans
from normlab.service.store import cache, checkpoints, compaction, discards, predictions
from normlab.service.store.database import OUTAGES, Database, describe_outage
from normlab.service.store.files import Storage
from normlab.service.store.workers import queue_name
from normlab.settings import Settings

if TYPE_CHECKING:
    from normlab.service.queue.broker import Broker

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
SWEEP_SECONDS = 60


class Reconciler:
    def __init__(self, settings: Settings, database: Database, storage: Storage) -> None:
        self._settings = settings
        self._database = database
        self._storage = storage
        self._nudged = threading.Event()
        self._stopped = threading.Event()

    @contextmanager
    def running(
        self, add_due_jobs: Callable[[], None] = lambda: None, sweep: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """`add_due_jobs` is called ahead of each reconciliation, and `sweep` ahead of removing old files."""
        thread = threading.Thread(target=self._loop, args=(add_due_jobs,), name="reconciler", daemon=True)
        thread.start()
        # A thread of its own: slow storage must not hold up a wake-up.
        threading.Thread(target=self._sweep, args=(sweep,), name="sweeper", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()
            self.nudge()
            thread.join(timeout=5)

    def nudge(self) -> None:
        """Reconcile now. Call it after the commit that queued a job."""
        self._nudged.set()

    def reconcile(self, *, trust_leases: bool = True) -> None:
        if trust_leases:
            self._requeue_lost_jobs()
        self._wake_idle_workers()

    def _loop(self, add_due_jobs: Callable[[], None]) -> None:
        last_problem, reachable_since = None, time.monotonic()
        while not self._stopped.is_set():
            self._nudged.clear()
            try:
                add_due_jobs()
                # While the database is down every lease runs out, so workers get time to renew theirs.
                self.reconcile(
                    trust_leases=time.monotonic() - reachable_since > self._settings.lease_seconds / 2
                )
                last_problem = None
            except Exception as error:  # Whatever is down will be tried again; say so once.
                if isinstance(error, OUTAGES):
                    reachable_since = time.monotonic()
                problem = describe_outage(error)
                if problem != last_problem:
                    logger.warning("Cannot hand out jobs for now: %s", problem)
                last_problem = problem
            self._nudged.wait(INTERVAL_SECONDS)

    def _sweep(self, first: Callable[[], None]) -> None:
        while True:
            try:
                first()
                remove_orphans(self._settings.scratch_dir)
                predictions.discard_expired(self._database)
                discards.remove_due(self._database, self._storage)
                cache.trim(self._database, self._storage, self._settings.cache_bytes)
                compaction.shrink(self._database)
                if self._database.reserve:
                    self._database.reserve.refill()
            except Exception as error:  # Whatever is down will be tried again.
                logger.warning("Cannot remove old files for now: %s", describe_outage(error))
            if self._stopped.wait(min(SWEEP_SECONDS, self._settings.prediction_hours * 3600)):
                return

    def _requeue_lost_jobs(self) -> None:
        with self._database.reading() as session:
            if not leases.any_held(session, leases.is_expired):
                return
        with self._database.writing() as session:
            lost = leases.revoke(session, leases.is_expired)
        for job in lost:
            logger.warning("%s fell silent, and is %s", job.log_label, job.status)
        checkpoints.tidy_up_after(self._database, self._storage, lost)

    def _wake_idle_workers(self) -> None:
        """A busy worker needs no message: it looks for more work by itself."""
        with self._database.reading() as session:
            idle = leases.idle_workers(session)
            kinds = {(each.gpus, each.memory_bytes, each.scripts_from) for each in idle}
            has_work = {kind: any_waits(session, *kind) for kind in kinds}
            teams = nodes.waiting_teams(session) if any(each.node_group for each in idle) else []
        wanted = {worker.name for team in teams for worker in team.workers}
        for each in idle:
            if each.name in wanted or has_work[each.gpus, each.memory_bytes, each.scripts_from]:
                self._broker.wake_up(queue_name(each.gpus, each.scripts_from, each.node_group))

    @cached_property
    def _broker(self) -> "Broker":
        # Celery is slow to import, and start-up need not wait for it.
        from normlab.service.queue.broker import Broker

        return Broker(self._settings)
