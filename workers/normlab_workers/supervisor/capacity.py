"""A worker's cores and GPUs, and which of them its runs hold."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import joblib

from normlab.service.queue.claims import Lane, cpu_lane, gpu_lane
from normlab.service.store.tables import Run


@dataclass(frozen=True)
class Share:
    """The `index`-th of `count` workers that divide one machine among them."""

    index: int = 0
    count: int = 1

    def cores(self) -> int:
        usable: int = joblib.cpu_count()  # Within the CPU affinity, and within a container's quota.
        return max(usable // self.count, 1)

    def gpus(self, found: Sequence[int]) -> list[int]:
        return list(found[self.index :: self.count])


@dataclass(frozen=True, eq=False)
class Seat:
    """What one run holds: GPUs, or else cores."""

    gpus: tuple[int, ...] = ()
    cores: int = 0


class Capacity:
    def __init__(self, cores: int, gpus: Sequence[int], max_cpu_runs: int) -> None:
        self.cores = cores
        self.gpus = list(gpus)
        self._max_cpu_runs = max_cpu_runs
        self._gpu_lane, self._cpu_lane = gpu_lane(cores, len(gpus)), cpu_lane(cores, len(gpus))
        self._seats: set[Seat] = set()
        self._lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._seats

    def openings(self) -> Iterator[tuple[Lane, int]]:
        """Each lane that has room, with how many GPUs or cores are free in it."""
        if free_gpus := self._free_gpus():
            yield self._gpu_lane, len(free_gpus)
        with self._lock:
            held = [seat.cores for seat in self._seats if seat.cores]
        if sum(held) < self.cores and len(held) < self._max_cpu_runs:
            yield self._cpu_lane, self.cores - sum(held)

    def seat(self, lane: Lane, run: Run) -> Seat:
        assert run.threads is not None, "a claim settles the threads"
        if lane is self._gpu_lane:
            seat = Seat(gpus=tuple(self._free_gpus()[: run.ranks]))
        else:
            seat = Seat(cores=min(run.threads * run.ranks, self.cores))
        with self._lock:
            self._seats.add(seat)
        return seat

    def release(self, seat: Seat) -> None:
        with self._lock:
            self._seats.remove(seat)

    def _free_gpus(self) -> list[int]:
        with self._lock:
            return [gpu for gpu in self.gpus if not any(gpu in seat.gpus for seat in self._seats)]
