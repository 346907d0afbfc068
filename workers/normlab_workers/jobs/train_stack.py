"""One attempt at each of several runs that differ in nothing that gives a step its shape."""

from normlab.spec.stacking import step_shape
from normlab_workers.jobs.train import attempt, environment_of, explained
from normlab_workers.protocol import Outcome, StackEnded, Train, TrainStack
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.devices import rank_devices
from normlab_workers.runtime.randomness import RandomStream
from normlab_workers.training.stacking.stack import Member, run_together
from normlab_workers.training.turns import Turns


def train_stack(command: TrainStack, channel: Channel) -> StackEnded:
    """A fault in the shared pass belongs to no one run. It ends the process, and each then goes on alone."""
    first = command.runs[0]
    device = rank_devices(first)[0]
    with environment_of(first) as reference:
        channels = {
            Member(_contained(run, own, reference, len(command.runs)), RandomStream(device), own.log): own
            for run, own in zip(command.runs, channel.members, strict=True)
        }
        kind = (step_shape(first.spec), first.dataset_folder, device, first.threads)
        for member, outcome in run_together(list(channels), kind):
            channels[member].send(outcome)
    return StackEnded()


def _contained(command: Train, channel: Channel, reference: bool, size: int) -> Turns[Outcome]:
    channel.log(f"In a stack of {size} runs.")
    try:
        return (yield from attempt(command, channel, reference))
    except Exception as error:
        return explained(error, channel)
