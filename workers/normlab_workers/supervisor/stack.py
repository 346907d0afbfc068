"""One process that a stack of runs shares. Each run's attempt is a member of it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from normlab_workers.protocol import (
    Event,
    FromMember,
    JobCommand,
    Logged,
    StackEnded,
    Stop,
    Train,
    TrainStack,
)
from normlab_workers.supervisor.hosts import Host, OwnProcess, Pace
from normlab_workers.supervisor.inbox import BACKLOG, Exited, Inbox
from normlab_workers.supervisor.process import JobProcess

LOOK_AROUND_SECONDS = 2


def run_stack(
    host: OwnProcess, attempts: Sequence[Callable[[Host], None]], is_hoarding: Callable[[], bool]
) -> None:
    """Returns once every attempt has ended."""
    shared, ended = SharedProcess(len(attempts)), threading.Event()

    def disband_if_hoarding() -> None:
        was_hoarding = False  # One look could fall between two jobs of a busy worker.
        while not ended.wait(LOOK_AROUND_SECONDS):
            if (is_now := is_hoarding()) and was_hoarding:
                shared.disband()
            was_hoarding = is_now

    with ThreadPoolExecutor(len(attempts) + 1, "stack") as threads:
        futures = [
            threads.submit(member.lend, attempt)
            for member, attempt in zip(shared.members, attempts, strict=True)
        ]
        futures.append(threads.submit(disband_if_hoarding))
        try:
            shared.run(host)
        finally:
            ended.set()
    for future in futures:
        future.result()


class SharedProcess:
    """Starts its process once every member has joined or left, and passes each event on to its member."""

    def __init__(self, size: int) -> None:
        self.members = [Member(self, Pace.for_jobs(size)) for _ in range(size)]
        self.changed = threading.Condition()
        self.has_started = False
        self._joined: list[Member] = []
        self._process: JobProcess | None = None
        self._is_suspect = False

    def run(self, host: OwnProcess) -> None:
        with self.changed:
            self.changed.wait_for(lambda: all(member.command or member.is_left for member in self.members))
        commands = {member: member.command for member in self.members if member.command}
        self._joined = list(commands)
        try:
            if commands:
                with host.running(TrainStack(runs=list(commands.values()))) as (process, _):
                    self._share(process)
        finally:
            self._start(None)
            for member in self._joined:
                member.inbox.put(Exited(1))  # In case there never was a process.

    def stop(self, member: "Member", stop: Stop) -> None:
        with self.changed:
            if self._process is not None:
                self._process.send(stop.model_copy(update={"member": self._joined.index(member)}))

    def disband(self) -> None:
        """Every run saves its state and goes back to the queue, from which they are shared out anew."""
        with self.changed:
            if self._process is not None:
                self._process.send(Stop(resumable=True))

    def abandon(self, member: "Member") -> None:
        """The others go on. The process may be stuck or unsound, and is killed after the last of them."""
        self._is_suspect = True
        self.stop(member, Stop(resumable=False))

    def note_leaving(self) -> None:
        with self.changed:
            if self._process is not None and self._is_suspect and self._is_empty():
                self._process.kill()
            self.changed.notify_all()

    def _share(self, process: JobProcess) -> None:
        self._start(process)
        try:
            for event in process.events():
                if isinstance(event, StackEnded):
                    break
                if isinstance(event, FromMember):
                    self._joined[event.member].deliver(event.event)
                elif isinstance(event, Logged | Exited):
                    for member in self._joined:
                        member.deliver(event)
            with self.changed:
                self.changed.wait_for(self._is_empty)
        finally:
            self._start(None)

    def _start(self, process: JobProcess | None) -> None:
        with self.changed:
            self._process, self.has_started = process, True
            self.changed.notify_all()

    def _is_empty(self) -> bool:
        return all(member.is_left for member in self._joined)


class Member:
    """To its attempt it is both a host and a process, which can be stopped and killed without the others."""

    def __init__(self, shared: SharedProcess, pace: Pace) -> None:
        self.pace = pace
        self.inbox = Inbox()
        self.command: Train | None = None
        self.is_left = False
        self._shared = shared
        self._is_killed = False

    def lend(self, attempt: Callable[[Host], None]) -> None:
        try:
            attempt(self)
        finally:
            self._leave()  # It may have ended before it had a command.

    @contextmanager
    def running(self, command: JobCommand) -> Iterator[tuple["Member", None]]:
        assert isinstance(command, Train)
        with self._shared.changed:
            self.command = command
            self._shared.changed.notify_all()
            self._shared.changed.wait_for(lambda: self._shared.has_started)
        try:
            yield self, None
        except BaseException:
            self.kill()
            raise
        finally:
            self._leave()

    def send(self, command: Stop) -> None:
        self._shared.stop(self, command)

    def kill(self) -> None:
        if not self._is_killed:
            self._is_killed = True
            self._shared.abandon(self)
            self.inbox.put(Exited(-signal.SIGKILL))

    def _leave(self) -> None:
        self.is_left = True
        self._shared.note_leaving()

    def deliver(self, event: Event | Exited) -> None:
        while self.inbox.qsize() >= BACKLOG and not self.is_left:
            time.sleep(0.1)
        if not self.is_left:
            self.inbox.put(event)
