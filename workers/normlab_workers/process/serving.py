"""A child process's loop: commands come in on standard input, and events leave on standard output."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO

import torch
from PIL import Image

from normlab_workers.protocol import COMMANDS, Event, JobCommand, Outcome, Ready, StackEnded, Stop, TrainStack
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.devices import check_device
from normlab_workers.runtime.memory import release_memory

# A supervisor with a job in hand sends it well within this time, and it then waits for no warm-up.
IDLE_SECONDS = 0.2

Jobs = SimpleQueue[tuple[JobCommand, Channel] | None]
Handlers = Mapping[str, Callable[[Any, Channel], Outcome | StackEnded]]
"""By the `kind` of their command."""


class EventWriter:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __call__(self, event: Event) -> None:
        self._stream.write(event.model_dump_json().encode() + b"\n")
        self._stream.flush()


def serve(
    handlers: Handlers, devices: Sequence[torch.device], warm_ups: Sequence[Callable[[], object]]
) -> None:
    """Check the kernels on `devices`, and then do one job after another until the input closes."""
    # systemd signals every process of a service. The supervisor then asks for a stop that saves the run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Image.MAX_IMAGE_PIXELS = None  # `max_image_pixels` alone decides.
    send = EventWriter(take_standard_output())
    jobs: Jobs = SimpleQueue()
    threading.Thread(target=read_commands, args=(jobs, send), daemon=True).start()
    reports = [check_device(device) for device in devices]
    send(Ready(devices=reports))
    # The warm-ups run the CPU's kernels.
    is_without_kernels = any((each.device, each.backend) == ("cpu", "reference") for each in reports)
    do_jobs(jobs, handlers, [] if is_without_kernels else list(warm_ups))


def take_standard_output() -> BinaryIO:
    """From here on, a stray print lands in the log instead of between two events."""
    events = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return events


def read_commands(jobs: Jobs, send: EventWriter) -> None:
    channel = Channel(send)
    try:
        # A stream of its own: the interpreter aborts at exit if a thread is reading sys.stdin.
        for line in os.fdopen(os.dup(0), "rb"):
            command = COMMANDS.validate_json(line)
            if isinstance(command, JobCommand):
                channel = Channel(send, len(command.runs) if isinstance(command, TrainStack) else 0)
                jobs.put((command, channel))
            else:
                channel.ask_to_stop(command)  # harmless if that job has ended: the next has its own channel
    except ValueError as error:
        print(f"Not a command: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    channel.ask_to_stop(Stop(resumable=False))
    jobs.put(None)


def do_jobs(jobs: Jobs, handlers: Handlers, warm_ups: list[Callable[[], object]]) -> None:
    gc.freeze()  # A full collection then skips the libraries' objects, which takes it from 100 ms to 1.
    while True:
        try:
            job = jobs.get(timeout=IDLE_SECONDS if warm_ups else None)
        except Empty:
            warm_ups.pop(0)()
            release_memory()
            gc.freeze()
            continue
        if job is None:
            return
        command, channel = job
        channel.send(handlers[command.kind](command, channel))
        release_memory()
