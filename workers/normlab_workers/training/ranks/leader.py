"""A worker's first rank starts the others, watches them, and ends them.

`torchrun` and `multiprocessing.spawn` would start the first rank anew too, and it has to be this process,
which is warm and holds the line to the supervisor.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from normlab_workers.protocol import Train, Waited
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import rank_devices
from normlab_workers.runtime.failures import Diverged, describe_failure
from normlab_workers.training.ranks.follower import OUT_OF_MEMORY_STATUS, Assignment
from normlab_workers.training.ranks.group import SeveralRanks

POLL_SECONDS = 0.05
# A rank's sockets close a moment before its exit can be seen.
DEATH_NOTICE_SECONDS = 2.0
# How long a rank gets to leave its groups and exit, before it is killed.
EXIT_SECONDS = 10.0

Followers = list[subprocess.Popen[bytes]]


@contextmanager
def leading(ranks: SeveralRanks, command: Train, channel: Channel, reference: bool) -> Iterator[None]:
    """The ranks are connected within the block. If one dies there, so does this process.

    NCCL requires every rank to destroy or abort its groups, so none is killed before it has had the chance.
    """
    with ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=command.work_folder))) / "ranks"
        assignments = (
            Assignment(command=command, rank=rank, rendezvous=rendezvous, reference=reference)
            for rank in range(ranks.rank + 1, ranks.rank + command.spec.resources.ranks)
        )
        followers = [stack.enter_context(_follower(assignment)) for assignment in assignments]
        try:
            with _watching(ranks, followers, channel):
                ranks.connect(command.node or rendezvous, rank_devices(command)[0])
                if command.node and not command.gpus:
                    ranks.report_waiting = lambda share: channel.send(Waited(share=share))
                yield
        except (Interrupted, Diverged):  # All ranks raise these at the same step.
            _finish_together(ranks, followers)
            raise
        except BaseException:
            _abort_together(ranks, followers)
            raise
        _finish_together(ranks, followers)


def _finish_together(ranks: SeveralRanks, followers: Followers) -> None:
    _send_last(followers, b"finished\n")
    ranks.disconnect()


def _abort_together(ranks: SeveralRanks, followers: Followers) -> None:
    _send_last(followers, b"")
    ranks.abort()


def _send_last(followers: Followers, line: bytes) -> None:
    for process in followers:
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(line)


@contextmanager
def _follower(assignment: Assignment) -> Iterator[subprocess.Popen[bytes]]:
    arguments = [sys.executable, "-P", "-m", Assignment.__module__]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as process:
        try:
            assert process.stdin is not None
            process.stdin.write(assignment.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            yield process
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
            process.kill()


@contextmanager
def _watching(ranks: SeveralRanks, followers: Followers, channel: Channel) -> Iterator[None]:
    """From a thread, since the main one may be inside a collective that will never end."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            statuses = {rank: process.poll() for rank, process in enumerate(followers, start=ranks.rank + 1)}
            if ended := {rank: status for rank, status in statuses.items() if status is not None}:
                try:
                    _abort_together(ranks, followers)
                finally:
                    _end_attempt(ended, channel)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except (Interrupted, Diverged):
        raise
    except Exception:
        # A broken connection is a crash, from which the run resumes, and not this rank's own failure.
        watcher.join(DEATH_NOTICE_SECONDS)
        raise
    finally:
        done.set()
        watcher.join()


def _end_attempt(statuses: dict[int, int], channel: Channel) -> None:
    try:
        for rank, status in statuses.items():
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            channel.log(f"Rank {rank} {how}.")
        if OUT_OF_MEMORY_STATUS in statuses.values():
            channel.send(describe_failure(MemoryError()))
    finally:
        os._exit(1)
