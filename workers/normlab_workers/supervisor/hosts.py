"""Where an attempt's job runs: in a process of its own, or as a member of one that a stack of runs shares."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from normlab_workers.protocol import JobCommand
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.memory import MemoryGuard, Usage
from normlab_workers.supervisor.pool import ProcessPool
from normlab_workers.supervisor.process import JobProcess, Running


class Pace(NamedTuple):
    """How often an attempt looks for a stop, and writes its notes. Both take time from training."""

    poll_seconds: float
    write_seconds: float

    @classmethod
    def for_jobs(cls, in_process: int) -> Self:
        return cls(min(0.25 * in_process, 0.5), min(0.25 * in_process, 3))


class Host(Protocol):
    pace: Pace

    def running(self, command: JobCommand) -> AbstractContextManager[tuple[Running, Usage | None]]: ...


@dataclass
class OwnProcess:
    pool: ProcessPool
    guard: MemoryGuard
    allocation: Allocation
    pace = Pace.for_jobs(1)

    @contextmanager
    def running(self, command: JobCommand) -> Iterator[tuple[JobProcess, Usage]]:
        with self.pool.borrow(self.allocation.gpus) as process:
            process.send(command)
            with self.guard.watching(process, self.allocation.memory_bytes) as usage:
                yield process, usage
