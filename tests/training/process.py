"""A real training process, driven as its supervisor drives it."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from normlab_workers import protocol
from tests.training.runs import Run

DEADLINE_SECONDS = 300


class TrainingProcess:
    def __init__(self, folder):
        self.stderr = folder / "stderr.log"
        self._events = SimpleQueue()

    def __enter__(self):
        with self.stderr.open("wb") as stderr:
            self.child = subprocess.Popen(
                [sys.executable, "-m", "normlab_workers.process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                process_group=0,
            )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        self.ready = self.next_event()
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self._reader.join()
        self.child.__exit__(None, None, None)

    def send(self, command):
        self.child.stdin.write(command.model_dump_json().encode() + b"\n")
        self.child.stdin.flush()

    def next_event(self):
        """None once the process has closed its output."""
        line = self._events.get(timeout=DEADLINE_SECONDS)
        return line and protocol.EVENTS.validate_json(line)

    def events_until(self, condition):
        events = []
        while (event := self.next_event()) is not None:
            events.append(event)
            if condition(event):
                break
        return events

    def until_outcome(self):
        return self.events_until(lambda event: isinstance(event, protocol.Outcome))

    def train(self, command):
        self.send(command)
        return Run(self.until_outcome())

    def _read(self):
        for line in self.child.stdout:
            self._events.put(line)
        self._events.put(None)
