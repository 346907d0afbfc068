"""An attempt's writes. Each holds the lease, and outlasts an outage or a full disk."""

import itertools
import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from sqlalchemy.orm import Session

from normlab.errors import DISK_FULL, Unavailable
from normlab.service.context import Service
from normlab.service.queue.claims import J
from normlab.service.queue.leases import Lease
from normlab.service.store.database import OUTAGES, describe_outage

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 0.5


class Abandoned(Exception):
    """The attempt had to stop while it was waiting out an outage."""


class Journal(Generic[J]):
    def __init__(self, service: Service, lease: Lease[J], out_of_time: threading.Event) -> None:
        self._service = service
        self._lease = lease
        self._out_of_time = out_of_time

    def patiently(self, action: Callable[[], T]) -> T:
        """Try until it works. An action must bear repeating: a commit may succeed and still raise."""
        for tries in itertools.count():
            try:
                return action()
            except (*OUTAGES, Unavailable, OSError) as error:
                if isinstance(error, OSError) and error.errno not in DISK_FULL:
                    raise
                if tries == 0:
                    label = self._lease.job.log_label
                    logger.warning("%s waits until it can write: %s", label, describe_outage(error))
                if self._out_of_time.wait(RETRY_SECONDS):
                    raise Abandoned from error
        raise AssertionError("the count never ends")

    def write(self, change: Callable[[Session, J], T]) -> T:
        def transact() -> T:
            with self._service.database.writing() as session:
                return change(session, self._lease.hold(session))

        return self.patiently(transact)
