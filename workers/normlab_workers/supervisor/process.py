"""The child process that trains or predicts, seen from its supervisor."""

import logging
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

import psutil
from pydantic import ValidationError

from normlab.settings import environment_without_secrets
from normlab_workers.protocol import EVENTS, Command, Event, Logged, Ready, Stop
from normlab_workers.supervisor.inbox import BACKLOG, Exited, Inbox

logger = logging.getLogger(__name__)

# Leads the process group, and kills it when its input closes, as it does when the supervisor dies.
# It is a process of its own, so it acts even while training is deep in native code.
GUARD = ["sh", "-c", "trap '' TERM; read _; kill -s KILL 0"]

ALL_JOBS = "normlab_workers.process"
PREDICTIONS_ONLY = "normlab_workers.process.predictions"


class Stoppable(Protocol):
    def send(self, command: Stop) -> None: ...

    def kill(self) -> None: ...


class Running(Stoppable, Protocol):
    """A job in progress, as its attempt sees it."""

    inbox: Inbox


class JobProcess:
    def __init__(
        self, gpus: tuple[int, ...] = (), *, find_gpus: bool = False, module: str = ALL_JOBS
    ) -> None:
        """With `find_gpus`, its `Ready` reports on every GPU of the machine."""
        named = "all" if find_gpus else ",".join(map(str, gpus))
        self.gpus = gpus
        self.has_listener = False
        self.inbox = Inbox(BACKLOG)
        self._killed = threading.Event()
        self._sending = threading.Lock()
        self._ranks: list[psutil.Process] = []
        self._ranks_found_at = -math.inf
        environment = environment_without_secrets()
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, env=environment, process_group=0)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *(["--gpus", named] if named else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            process_group=self._guard.pid,
        )
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read_events, self._read_output)
        ]
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        for thread in (*self._readers, self._reaper):
            thread.start()

    @property
    def is_alive(self) -> bool:
        return self._child.returncode is None and not self._killed.is_set()

    def ranks(self) -> list[psutil.Process]:
        """It and its children. Finding those reads every process, so it is done once a second."""
        if time.monotonic() > self._ranks_found_at + 1:
            with suppress(psutil.NoSuchProcess):
                first = psutil.Process(self._child.pid)
                self._ranks, self._ranks_found_at = [first, *first.children()], time.monotonic()
        return self._ranks if self.is_alive else []

    def send(self, command: Command) -> None:
        """A dead process takes no command, and `events` tells of its end."""
        assert self._child.stdin is not None
        with self._sending, suppress(BrokenPipeError, ValueError):
            self._child.stdin.write(command.model_dump_json().encode() + b"\n")
            self._child.stdin.flush()

    def events(self) -> Iterator[Event | Exited]:
        while not isinstance(event := self.inbox.get(), Exited):
            yield event
        yield event

    def wait_until_ready(self) -> Ready | Exited:
        return next(event for event in self.events() if isinstance(event, Ready | Exited))

    def kill(self) -> None:
        """End it with all of its ranks. What it has already said can still be read."""
        if not self._killed.is_set():  # Once the group is gone, its id may be another's.
            self._killed.set()
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kill it, and discard whatever it had to say."""
        self.kill()
        while self._reaper.is_alive():
            with suppress(queue.Empty):
                self.inbox.get(timeout=0.01)

    def _read_events(self) -> None:
        assert self._child.stdout is not None
        try:
            with self._child.stdout as lines:
                for line in lines:
                    if line.endswith(b"\n"):  # A process that is killed may stop in mid-line.
                        self.inbox.put(EVENTS.validate_json(line))
        except ValidationError:
            logger.exception("Child process %d broke the protocol", self._child.pid)
            self.kill()

    def _read_output(self) -> None:
        assert self._child.stderr is not None
        with self._child.stderr as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                if self.has_listener:
                    self.inbox.put(Logged(message=text))
                else:
                    logger.warning("Child process %d: %s", self._child.pid, text)

    def _reap(self) -> None:
        status = self._child.wait()
        self.kill()  # Its other ranks would keep the pipes open.
        for reader in self._readers:
            reader.join()
        self._guard.communicate()
        assert self._child.stdin is not None
        with self._sending, suppress(BrokenPipeError):
            self._child.stdin.close()
        self.inbox.put(Exited(status))
