"""Warm child processes. A cold one needs seconds to its first step, and a warm one milliseconds."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from normlab_workers.supervisor.process import ALL_JOBS, JobProcess


class ProcessPool:
    def __init__(self, module: str = ALL_JOBS) -> None:
        self._module = module
        self._idle: list[JobProcess] = []
        self._lock = threading.Lock()
        self._closed = False

    def add(self, process: JobProcess) -> None:
        with self._lock:
            self._idle.append(process)

    @contextmanager
    def borrow(self, gpus: tuple[int, ...]) -> Iterator[JobProcess]:
        """If the process is dead when it comes back, another starts to warm up in its place."""
        process = self._take(gpus)
        process.has_listener = True
        try:
            yield process
        except BaseException:
            process.kill()  # It may be in the middle of a job.
            raise
        finally:
            process.has_listener = False
            self._give_back(process)

    def keep_at_most(self, count: int) -> None:
        """Of the idle processes on the CPU, whose memory a job needs."""
        with self._lock:
            for process in [each for each in self._idle if not each.gpus][count:]:
                self._idle.remove(process)
                process.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    def _take(self, gpus: tuple[int, ...]) -> JobProcess:
        with self._lock:
            for process in [each for each in self._idle if not each.is_alive or _is_in_the_way(each, gpus)]:
                self._idle.remove(process)
                process.close()
            for process in self._idle:
                if process.gpus == gpus:
                    self._idle.remove(process)
                    return process
        return JobProcess(gpus, module=self._module)

    def _give_back(self, process: JobProcess) -> None:
        with self._lock:
            if process.is_alive and not self._closed:
                self._idle.insert(0, process)  # Ahead of any that is still warming up.
                return
            process.close()
            if not self._closed:
                self._idle.append(JobProcess(process.gpus, module=self._module))


def _is_in_the_way(process: JobProcess, gpus: tuple[int, ...]) -> bool:
    """An idle process holds memory on its GPUs, which a job on another set of them may need."""
    return process.gpus != gpus and not set(process.gpus).isdisjoint(gpus)
