"""The memory that a worker has, and what it does when its jobs take more than their estimates."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

# The rest is for the supervisor, the API and the system.
SHARE_FOR_JOBS = 0.85
# A container's limit, under cgroups 2 and 1.
LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
POLL_SECONDS = 0.1
# If the machine runs out between two looks, the kernel kills the process with the highest of these.
WITHIN_ESTIMATE, OVER_ESTIMATE = 500, 1000


def usable_memory() -> int:
    limits = [file.read_text().strip() for file in LIMIT_FILES if file.exists()]
    return int(
        SHARE_FOR_JOBS * min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))])
    )


class Family(Protocol):
    """A job's processes."""

    def ranks(self) -> list[psutil.Process]: ...

    def kill(self) -> None: ...


@dataclass(eq=False)
class Usage:
    process: Family
    estimate: int
    limit: int
    """Of all of its worker's jobs together."""
    taken: int = 0
    was_killed: bool = False


class MemoryGuard:
    """A job may pass its estimate while there is room. After that, the one furthest past it is killed."""

    def __init__(self, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes
        self._usages: set[Usage] = set()
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, process: Family, estimate: int) -> Iterator[Usage]:
        usage, done = Usage(process, estimate, self.memory_bytes), threading.Event()

        def loop() -> None:
            while not done.wait(POLL_SECONDS):
                self._look(usage)

        with self._lock:
            self._usages.add(usage)
        threading.Thread(target=loop, name="memory", daemon=True).start()
        try:
            yield usage
        finally:
            done.set()
            with self._lock:  # From here on the process may have another job.
                self._usages.remove(usage)

    def _look(self, usage: Usage) -> None:
        ranks = usage.process.ranks()
        taken = sum(map(private_memory, ranks))
        for rank in ranks:
            with suppress(OSError):  # It has ended, or this is not Linux.
                score = OVER_ESTIMATE if taken > usage.estimate else WITHIN_ESTIMATE
                Path(f"/proc/{rank.pid}/oom_score_adj").write_text(str(score))
        with self._lock:
            if not usage.was_killed:  # Its next attempt asks for more by what it had at the end.
                usage.taken = taken
            alive = [each for each in self._usages if not each.was_killed]
            if sum(each.taken for each in alive) > self.memory_bytes:
                culprit = max(alive, key=lambda each: each.taken - each.estimate)
                culprit.was_killed = True
                culprit.process.kill()


def private_memory(process: psutil.Process) -> int:
    """Without the libraries and mapped datasets, which processes share and the kernel can drop."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))
