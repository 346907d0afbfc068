"""One attempt at a run, or at each run of a stack, from the command to the outcome."""

from collections.abc import Iterator
from contextlib import contextmanager

from normlab_workers.protocol import Outcome, StackEnded, Train, TrainStack
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.devices import check_device, job_environment, rank_devices
from normlab_workers.training.attempt import Attempt, explained
from normlab_workers.training.stacking.stack import train_together


def train(command: Train, channel: Channel, *, publish: bool = True) -> Outcome:
    """Sends every event but the outcome. Without `publish`, no file is written."""
    try:
        with _environment(command) as reference:
            return Attempt(command, channel, reference, publish=publish).run()
    except Exception as error:
        return explained(error, channel)


def train_stack(command: TrainStack, channel: Channel) -> StackEnded:
    """A fault in the shared pass belongs to no one run. It ends the process, and each then goes on alone."""
    with _environment(command.runs[0]) as reference:
        train_together(command.runs, channel.members, reference)
    return StackEnded()


@contextmanager
def _environment(command: Train) -> Iterator[bool]:
    """Yields whether it has to be the reference back end."""
    devices = rank_devices(command)
    reference = any(check_device(device).backend == "reference" for device in devices)
    with job_environment(command.threads, devices[0], reference):
        yield reference
