"""Any server on loopback, timed from its start to its first answer."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
import psutil

from tests.support.live import NORMLAB, kill
from tests.support.programs import free_port

PATIENCE_SECONDS = 120


class Server:
    def __init__(
        self, command: Sequence[object], port: int, health: str, environment: Mapping[str, str] | None = None
    ) -> None:
        self._command, self._health, self._environment = list(map(str, command)), health, environment
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_SECONDS)

    def __enter__(self) -> Self:
        started = time.perf_counter()
        self._process = psutil.Popen(
            self._command, env=self._environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while not self._answers():
            if self._process.poll() is not None or time.perf_counter() - started > PATIENCE_SECONDS:
                self.__exit__()
                raise RuntimeError(f"No answer from: {' '.join(self._command)}")
            time.sleep(0.02)
        self.seconds_to_answer = time.perf_counter() - started
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        with suppress(psutil.NoSuchProcess):
            kill(self._family())
        self._process.wait()

    def mebibytes(self) -> float:
        return resident_mebibytes(self._family())

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get(self._health).is_success
        return False


def normlab(data_dir: Path, workers: int = 0) -> Server:
    port = free_port()
    return Server(
        [NORMLAB, "serve", "--port", port, "--data-dir", data_dir, "--workers", workers], port, "/healthz"
    )


def resident_mebibytes(processes: Sequence[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20
