"""A worker's cores, GPUs and memory, and which of them its jobs hold."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from normlab.schema.scripts import ScriptsFrom
from normlab.service.queue.claims import (
    EXPORTS,
    OTHER_PREDICTIONS,
    SMALL_PREDICTIONS,
    JobQueue,
    cpu_runs,
    gpu_runs,
)
from normlab.service.queue.stacks import added_memory
from normlab.service.store.tables import Job, Run
from normlab.spec.memory import PROCESS_BYTES
from normlab_workers.supervisor.memory import MemoryGuard, usable_memory

# A container's quota and its period, under cgroups 2 and 1.
QUOTA_FILES = ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within the CPU affinity, and within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match " ".join(file.read_text() for name in QUOTA_FILES if (file := cgroup / name).exists()).split():
        case [quota, period, *_] if quota.isdecimal():
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


@dataclass(frozen=True)
class Share:
    """The `index`-th of `count` workers that divide one machine among them."""

    index: int = 0
    count: int = 1

    def cores(self) -> int:
        return max(usable_cores() // self.count, 1)

    def memory_bytes(self) -> int:
        return usable_memory() // self.count

    def gpus(self, found: Sequence[int]) -> list[int]:
        return list(found[self.index :: self.count])


@dataclass(frozen=True, eq=False)
class Allocation:
    """What one job or stack holds: memory, and GPUs or else cores."""

    queue: JobQueue[Job]
    gpus: tuple[int, ...] = ()
    cores: int = 0
    memory_bytes: int = PROCESS_BYTES


class Capacity:
    """Runs share the cores, GPUs and memory. Predictions never wait for them, since training can take days.

    There is room for one export and one small prediction, which hold nothing, and for one other prediction.
    That takes a free GPU, or else the free cores, or else one core beside the runs.
    """

    def __init__(
        self,
        cores: int,
        gpus: Sequence[int],
        max_cpu_runs: int,
        memory_bytes: int,
        scripts_from: ScriptsFrom = "nobody",
    ) -> None:
        self.cores = cores
        self.gpus = list(gpus)
        self.scripts_from = scripts_from
        self.guard = MemoryGuard(memory_bytes)
        self.memory_bytes = memory_bytes
        self._max_cpu_runs = max_cpu_runs
        self.gpu_runs = gpu_runs(cores, len(gpus), memory_bytes, scripts_from)
        self.cpu_runs = cpu_runs(cores, len(gpus), memory_bytes, scripts_from)
        self._allocations: set[Allocation] = set()
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._allocations

    def openings(self) -> Iterator[tuple[JobQueue[Job], int]]:
        """Each queue that there is room for, with how much is free: places, GPUs or cores."""
        jobs = Counter(allocation.queue for allocation in self._held())
        for queue in (SMALL_PREDICTIONS, OTHER_PREDICTIONS, EXPORTS):
            if not jobs[queue]:
                yield queue, 1
        if free_gpus := self._free_gpus():
            yield self.gpu_runs, len(free_gpus)
        if (free_cores := self._free_cores()) > 0 and jobs[self.cpu_runs] < self._max_cpu_runs:
            yield self.cpu_runs, free_cores

    def free_memory(self) -> int:
        return self.memory_bytes - sum(allocation.memory_bytes for allocation in self._held())

    def allocate(self, queue: JobQueue[Job], job: Job, *companions: Job) -> Allocation:
        allocation = self._allocation_for(queue, job)
        added = sum(added_memory(run) for run in companions if isinstance(run, Run))
        allocation = replace(allocation, memory_bytes=allocation.memory_bytes + added)
        with self._lock:
            self._allocations.add(allocation)
        return allocation

    def release(self, allocation: Allocation) -> None:
        with self._lock:
            self._allocations.remove(allocation)

    def _allocation_for(self, queue: JobQueue[Job], job: Job) -> Allocation:
        if isinstance(job, Run):
            assert job.threads is not None, "a claim settles the threads"
            if queue is self.gpu_runs:
                gpus = tuple(self._free_gpus()[: job.ranks])
                return Allocation(queue, gpus=gpus, memory_bytes=job.gpu_host_memory_bytes)
            cores = min(job.threads * job.ranks, self.cores)
            return Allocation(queue, cores=cores, memory_bytes=job.cpu_memory_bytes)
        if queue in (SMALL_PREDICTIONS, EXPORTS):
            return Allocation(queue)
        if free_gpus := self._free_gpus():
            return Allocation(queue, gpus=(free_gpus[0],))
        return Allocation(queue, cores=max(self._free_cores(), 1))

    def _held(self) -> list[Allocation]:
        with self._lock:
            return list(self._allocations)

    def _free_gpus(self) -> list[int]:
        held = {gpu for allocation in self._held() for gpu in allocation.gpus}
        return [gpu for gpu in self.gpus if gpu not in held]

    def _free_cores(self) -> int:
        return self.cores - sum(allocation.cores for allocation in self._held())
