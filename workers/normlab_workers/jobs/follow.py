"""The ranks of a node other than the first. They take the same steps, and store nothing."""

from contextlib import suppress

from normlab_workers.protocol import Follow, Outcome, Stopped
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import check_device, job_environment, rank_devices
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.attempt import explained
from normlab_workers.training.ranks.group import SeveralRanks
from normlab_workers.training.ranks.leader import leading
from normlab_workers.training.trainer import Trainer


def follow(order: Follow, channel: Channel) -> Outcome:
    command, resources = order.train, order.train.spec.resources
    assert command.node is not None
    ranks, devices = (
        SeveralRanks(command.node.rank * resources.ranks, resources.world_size),
        rank_devices(command),
    )
    try:
        reference = any(check_device(device).backend == "reference" for device in devices)
        with job_environment(command.threads, devices[0], reference):
            trainer = Trainer(command, Channel(lambda event: None), ranks)
            with suppress(Interrupted, Diverged), leading(ranks, command, channel, reference):
                trainer.run()
    except Exception as error:
        return explained(error, channel)
    return Stopped()
