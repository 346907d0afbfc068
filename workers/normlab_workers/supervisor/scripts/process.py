"""A script's processes, seen from their supervisor."""

import json
import math
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

import psutil

from normlab_workers.protocol import Stop
from normlab_workers.supervisor.scripts.workspace import Workspace, needed_folders

KEEPER = Path(__file__).with_name("keeper.py")
SAVING_SECONDS = 30
LONGEST_LINE, MOST_LINES, MOST_BYTES, LAST_LINES = 10_000, 100_000, 20_000_000, 200

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class ScriptProcess:
    def __init__(
        self,
        space: Workspace,
        command: Sequence[str],
        environment: Mapping[str, str],
        lease_end: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """The script is killed at `lease_end()` on the monotonic clock, even if this process freezes."""
        self.lines: deque[str] = deque()
        """Its output, for the caller to take."""
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.ended = threading.Event()
        self.status: int | None = None
        """Once it has ended. None if that was because its lease ran out."""
        self.was_stopped = False
        self._space, self._lease_end = space, lease_end
        self._sending = threading.Lock()
        self._family: list[psutil.Process] = []
        self._family_found_at = -math.inf
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", KEEPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={},
            start_new_session=True,
        )
        orders = {"command": command, "environment": dict(environment), "folder": str(space.code)}
        orders |= {"needed": [str(folder) for folder in (*needed_folders(), space.root)]}
        self._tell(json.dumps({**orders, "user": space.user, "until": lease_end()}))
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()
        threading.Thread(target=self._follow, daemon=True).start()

    def send(self, command: Stop) -> None:
        self.was_stopped = not self.ended.is_set()
        self._tell(f"stop {SAVING_SECONDS}")

    def kill(self) -> None:
        self.was_stopped = self.was_stopped or not self.ended.is_set()
        self._tell("stop 0")

    def ranks(self) -> list[psutil.Process]:
        if time.monotonic() > self._family_found_at + 1:
            with suppress(psutil.NoSuchProcess):
                self._family = psutil.Process(self._keeper.pid).children(recursive=True)
            self._family_found_at = time.monotonic() if self._family else -math.inf
        return self._family

    def _tell(self, line: str) -> None:
        assert self._keeper.stdin is not None
        with self._sending, suppress(BrokenPipeError, ValueError):
            self._keeper.stdin.write(line.encode() + b"\n")
            self._keeper.stdin.flush()

    def _follow(self) -> None:
        assert self._keeper.stdin is not None
        assert self._keeper.stdout is not None
        while self._keeper.poll() is None:
            self._tell(f"until {self._lease_end()}")
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(0.1)
        with self._keeper.stdout as answer:
            said = answer.read().strip()
        if not said:  # The keeper itself was killed.
            self._space.kill_strays()
        self.status = None if said == b"expired" else int(said or -signal.SIGKILL)
        self._reader.join(5)
        with self._sending, suppress(BrokenPipeError):
            self._keeper.stdin.close()
        self.ended.set()

    def _read_output(self) -> None:
        assert isinstance(self._keeper.stderr, BufferedReader)
        count = size = past_limit = 0
        with self._keeper.stderr as output:
            while line := output.readline(LONGEST_LINE):
                # As a terminal would show it: of a progress bar, only its last state.
                shown = line.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="replace")
                self.last_lines.append(text := _TERMINAL_CODE.sub("", shown))
                count, size = count + 1, size + len(text)
                if count <= MOST_LINES and size <= MOST_BYTES:
                    self.lines.append(text)
                elif (past_limit := past_limit + 1) == 1:
                    self.lines.append(f"The log is full. Only its last {LAST_LINES} lines will be added.")
        if past_limit:
            self.lines.extend(list(self.last_lines)[-past_limit:])
