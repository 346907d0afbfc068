"""The worker processes that `normlab serve` keeps alive beside the API."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from normlab.errors import Unavailable
from normlab.service.context import Service
from normlab.service.queue import leases
from normlab.service.store import workers
from normlab.service.store.checkpoints import tidy_up_after
from normlab.service.store.database import OUTAGES
from normlab.service.store.tables import Run

logger = logging.getLogger(__name__)

RESTART_DELAY_SECONDS = 1
# A stopping worker first saves its runs.
STOP_SECONDS = 60


@contextmanager
def local_workers(service: Service, count: int) -> Iterator[None]:
    stopping = threading.Event()
    keepers = [
        threading.Thread(target=_keep_alive, args=(service, f"{index}/{count}", stopping), daemon=True)
        for index in range(count)
    ]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    finally:
        stopping.set()
        for keeper in keepers:
            keeper.join()


def _keep_alive(service: Service, share: str, stopping: threading.Event) -> None:
    while not stopping.is_set():
        name = workers.new_worker_name()
        with _start(service, name, share) as worker:
            while worker.poll() is None and not stopping.wait(0.2):
                pass
            _stop(worker)
        _forget(service, name)
        if not stopping.wait(RESTART_DELAY_SECONDS):
            logger.warning("Worker %s ended with status %d. Starting another.", name, worker.returncode)


def _start(service: Service, name: str, share: str) -> subprocess.Popen[bytes]:
    # It stops when its input closes, so it cannot outlive this process. Ctrl-C reaches only this one.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "normlab_workers.supervisor", name, share],
        env=os.environ | service.settings.as_environment(),
        stdin=subprocess.PIPE,
        start_new_session=True,
    )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    try:
        worker.communicate(timeout=STOP_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()


def _forget(service: Service, name: str) -> None:
    """This worker is known to be dead, so its runs need not wait for their leases to expire."""
    with suppress(*OUTAGES, Unavailable):
        with service.database.writing() as session:
            workers.withdraw(session, name)
            lost = leases.revoke(session, Run.worker == name)
        tidy_up_after(service.database, service.storage, lost)
