"""One attempt at a job of any kind, from its claim to the end of its lease."""

import logging
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Generic, cast

from sqlalchemy.orm import Session

from normlab.records import InterruptionCause
from normlab.service.context import Service
from normlab.service.queue.claims import J
from normlab.service.queue.leases import Lease, LeaseLost
from normlab.text import show_bytes
from normlab_workers.protocol import JobCommand, Outcome, Report, Stopped
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.hosts import Host
from normlab_workers.supervisor.inbox import Exited
from normlab_workers.supervisor.journal import Abandoned, Journal
from normlab_workers.supervisor.nodes.node import Node
from normlab_workers.supervisor.process import Running
from normlab_workers.supervisor.watch import Watch

logger = logging.getLogger(__name__)


class CannotBegin(Exception):
    """Preparing a job has shown how it ends. Another attempt would do no better."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class LeasedAttempt(ABC, Generic[J]):
    _journal: Journal[J]

    def __init__(
        self, service: Service, job: J, worker_stopping: threading.Event, node: Node | None = None
    ) -> None:
        self._service = service
        self._job = job
        self._node = node
        self._lease = cast(Lease[J], node.lease) if node else Lease(job, service.settings.lease_seconds)
        self._watch = Watch(service.database, self._lease, worker_stopping)

    @property
    def _is_following(self) -> bool:
        return self._node is not None and not self._node.is_first

    def run(self, host: Host, allocation: Allocation, scratch: Path) -> None:
        label = self._job.log_label
        logger.info("%s %s", label, "joined" if self._is_following else "claimed")
        try:
            taking_part = self._node.taking_part(self._watch) if self._node else nullcontext()
            with taking_part, self._watch.watching(host.pace.poll_seconds):
                job = self._work(host, allocation, scratch)
            logger.info("%s %s", label, "left" if self._is_following else job.status)
        except LeaseLost:
            logger.warning("%s is no longer this worker's, and was stopped", label)
        except Exception:
            logger.exception("%s could not be concluded; it goes on when its lease expires", label)
        if self._is_following:  # The files that no row names yet may be the first node's.
            return
        try:
            self._tidy()
        except Exception as error:
            logger.warning("%s left files behind: %s", label, error)

    @abstractmethod
    def _work(self, host: Host, allocation: Allocation, scratch: Path) -> J: ...

    @abstractmethod
    def _interrupt(self, cause: InterruptionCause, explanation: str) -> J: ...

    @abstractmethod
    def _tidy(self) -> None:
        """Remove the stored files that nothing needs any more."""

    def _hand_back(self) -> J:
        if self._watch.reason == "shutdown":
            return self._interrupt("shutdown", "Its worker was shut down.")
        if self._watch.reason is None:
            return self._interrupt(
                "pause", "Its stack made room for a colleague, or is shared out to an idle device."
            )
        return self._interrupt("pause", "It was paused.")


class Attempt(LeasedAttempt[J]):
    """One whose job is done by a warm child process."""

    @abstractmethod
    def _prepare(self, allocation: Allocation, folder: Path) -> JobCommand:
        """Bring the job's files to this machine. `folder` is the attempt's own, with an empty `work`."""

    @abstractmethod
    def _record(self, events: Sequence[Report]) -> None: ...

    @abstractmethod
    def _leaves_process_sound(self, outcome: Outcome) -> bool:
        """After a failure that nobody foresaw, a process is not given another job."""

    @abstractmethod
    def _conclude(self, outcome: Outcome) -> J:
        """Store that the job has succeeded or failed."""

    @abstractmethod
    def _explain(self, exited: Exited) -> str: ...

    def _overflow(self, taken: int, allocation: Allocation, memory_bytes: int) -> J:
        """Store that the job was killed when it had `taken` too much of its worker's `memory_bytes`."""
        return self._interrupt(
            "crash", f"It was stopped at {show_bytes(taken)}, when its worker's memory ran out."
        )

    def _change(self, change: Callable[[J], None]) -> J:
        def apply(_: Session, job: Any) -> Any:
            change(job)
            return job

        return cast(J, self._journal.write(apply))

    def _work(self, host: Host, allocation: Allocation, scratch: Path) -> J:
        try:
            made = self._journal.patiently(
                lambda: tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
            )
            with made as folder:
                self._journal.patiently(Path(folder, "work").mkdir)
                command = self._prepare(allocation, Path(folder))
                with host.running(command) as (job, usage), self._watch.steering(job):
                    ending = self._follow(job, host.pace.write_seconds)
                if isinstance(ending, Exited) and usage is not None and usage.was_killed:
                    return self._overflow(usage.taken, allocation, usage.limit)
                if not isinstance(ending, Stopped | Exited):
                    return self._conclude(ending)
        except LeaseLost:
            raise
        except CannotBegin as refusal:
            return self._conclude(refusal.outcome)
        except Abandoned:
            ending = Stopped()
        except Exception as error:
            logger.exception("%s could not be supervised", self._job.log_label)
            return self._interrupt("crash", f"The worker met {type(error).__name__}: {error}")

        if isinstance(ending, Exited) and not self._watch.out_of_time.is_set():
            return self._interrupt("crash", self._explain(ending))
        return self._hand_back()

    def _follow(self, job: Running, write_seconds: float) -> Outcome | Exited:
        for batch in job.inbox.batches(write_seconds):
            self._record([event for event in batch if isinstance(event, Report)])
            if isinstance(last := batch[-1], Outcome) and not self._leaves_process_sound(last):
                job.kill()
            if isinstance(last, Outcome | Exited):
                return last
        raise AssertionError("the batches never end")
