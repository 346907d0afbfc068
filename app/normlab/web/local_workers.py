"""The worker processes that `normlab serve` keeps alive beside the API."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from normlab.errors import CannotStart, Unavailable
from normlab.service.context import Service
from normlab.service.queue import leases
from normlab.service.store import workers
from normlab.service.store.checkpoints import tidy_up_after
from normlab.service.store.database import OUTAGES
from normlab.settings import DeviceChoice

logger = logging.getLogger(__name__)

RESTART_DELAY_SECONDS = 1
# A stopping worker first saves its runs.
STOP_SECONDS = 60


@contextmanager
def local_workers(
    service: Service, url: str, count: int, device: DeviceChoice, stop_serving: Callable[[], None]
) -> Iterator[None]:
    """A worker that dies is replaced. One that lacks the GPU it was asked to use stops the service."""
    stopping, lacks_gpu = threading.Event(), threading.Event()

    def keep_alive(share: str) -> None:
        while not stopping.is_set():
            name = workers.new_worker_name()
            status = _run(service, url, [name, device, share], stopping)
            _forget(service, name)
            if status == os.EX_UNAVAILABLE:
                lacks_gpu.set()
                stop_serving()
                return
            if not stopping.wait(RESTART_DELAY_SECONDS):
                logger.warning("Worker %s ended with status %d. Starting another.", name, status)

    keepers = [
        threading.Thread(target=keep_alive, args=[f"{index}/{count}"], daemon=True) for index in range(count)
    ]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    finally:
        stopping.set()
        for keeper in keepers:
            keeper.join()
    if lacks_gpu.is_set():
        raise CannotStart("--device cuda needs a GPU for each worker. Leave it out to train on the CPU.")


def _run(service: Service, url: str, arguments: list[str], stopping: threading.Event) -> int:
    """One worker's life, to its exit status."""
    # It stops when its input closes, so it cannot outlive this process. Ctrl-C reaches only this one.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "normlab_workers.supervisor", *arguments],
        env={"NORMLAB_NODE_ADDRESS": "127.0.0.1"}
        | os.environ
        | service.settings.as_environment()
        | {"NORMLAB_URL": url},
        stdin=subprocess.PIPE,
        start_new_session=True,
    ) as worker:
        while worker.poll() is None and not stopping.wait(0.2):
            pass
        try:
            worker.communicate(timeout=STOP_SECONDS)
        except subprocess.TimeoutExpired:
            worker.kill()
    return worker.returncode


def _forget(service: Service, name: str) -> None:
    with suppress(*OUTAGES, Unavailable):
        with service.database.writing() as session:
            lost = leases.forget_worker(session, name)
        tidy_up_after(service.database, service.storage, lost)
