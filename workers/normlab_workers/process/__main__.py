"""The training process: commands come in on standard input, and events leave on standard output."""

import argparse
import gc
import os
import signal
import sys
import threading
from queue import Empty, SimpleQueue
from typing import BinaryIO

from normlab_workers.jobs.train import train
from normlab_workers.process.warm_up import WARM_UPS
from normlab_workers.protocol import COMMANDS, Event, Ready, Stop, Train
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.devices import check_device, find_devices
from normlab_workers.runtime.memory import keep_freed_pages, release_memory

# A supervisor with a run in hand sends it well within this time, and it then waits for no warm-up.
IDLE_SECONDS = 0.2

Runs = SimpleQueue[tuple[Train, Channel] | None]


class EventWriter:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __call__(self, event: Event) -> None:
        self._stream.write(event.model_dump_json().encode() + b"\n")
        self._stream.flush()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m normlab_workers.process", description=__doc__)
    parser.add_argument("--gpus", default="", help="device indices, such as 0,1; or all")
    try:
        devices = find_devices(parser.parse_args().gpus)
    except ValueError as error:
        parser.error(str(error))

    # systemd signals every process of a service. The supervisor then asks for a stop that saves the run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    send = EventWriter(take_standard_output())
    keep_freed_pages()
    runs: Runs = SimpleQueue()
    threading.Thread(target=read_commands, args=(runs, send), daemon=True).start()
    send(Ready(devices=[check_device(device) for device in devices]))
    serve(runs)


def take_standard_output() -> BinaryIO:
    """From here on, a stray print lands in the log instead of between two events."""
    events = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return events


def read_commands(runs: Runs, send: EventWriter) -> None:
    channel = Channel(send)
    try:
        # A stream of its own: the interpreter aborts at exit if a thread is reading sys.stdin.
        for line in os.fdopen(os.dup(0), "rb"):
            command = COMMANDS.validate_json(line)
            if isinstance(command, Train):
                channel = Channel(send)
                runs.put((command, channel))
            else:
                channel.stop = command  # harmless if that run has ended: the next has its own channel
    except ValueError as error:
        print(f"Not a command: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    channel.stop = channel.stop or Stop(resumable=False)
    runs.put(None)


def serve(runs: Runs) -> None:
    warm_ups = list(WARM_UPS)
    gc.freeze()  # A full collection then skips the libraries' objects, which takes it from 100 ms to 1.
    while True:
        try:
            run = runs.get(timeout=IDLE_SECONDS if warm_ups else None)
        except Empty:
            warm_ups.pop(0)()
            release_memory()
            gc.freeze()
            continue
        if run is None:
            return
        command, channel = run
        channel.send(train(command, channel))
        release_memory()


if __name__ == "__main__":
    main()
