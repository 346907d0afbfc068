"""Trains several runs in step, and takes their ordinary steps all at once."""

import itertools
import math
import time
from collections.abc import Hashable, Sequence
from functools import partial

from normlab.spec.stacking import step_shape
from normlab_workers.protocol import Train
from normlab_workers.runtime.channel import Channel
from normlab_workers.training.attempt import explained
from normlab_workers.training.stacking.member import Member, Result
from normlab_workers.training.stacking.network import StackedNetwork
from normlab_workers.training.stacking.trial_step import parts_to_widen
from normlab_workers.training.stacking.updates import SharedUpdate

# By the kind of stack, and the number of its runs.
_WIDENABLE: dict[Hashable, frozenset[str] | None] = {}


def train_together(commands: Sequence[Train], channels: Sequence[Channel], reference: bool) -> None:
    """Each run sends its own events on its own channel, and its outcome too."""
    first, members = commands[0], list[Member]()
    kind = (step_shape(first.spec), first.dataset_folder, tuple(first.gpus), first.threads)
    for command, channel in zip(commands, channels, strict=True):
        channel.log(f"In a stack of {len(commands)} runs.")
        try:
            members.append(Member(command, channel, reference))
        except Exception as error:
            channel.send(explained(error, channel))

    stack, width = None, 0
    results: Sequence[Result | None] = [None] * len(members)
    while members := [each for each, result in zip(members, results, strict=True) if each.advance(result)]:
        if len(members) != width or (stack and not stack.is_in_step()):
            stack, width = _formed(members, kind), len(members)
        results = stack.step() if stack else [None] * width


class Stack:
    def __init__(self, network: StackedNetwork, members: Sequence[Member]) -> None:
        self.members, self._network, self._updates, first = members, network, [], 0
        for _, alike in itertools.groupby(members, lambda each: (each.learner.training, each.step.number)):
            learners = [member.learner for member in alike]
            self._updates.append(SharedUpdate(learners, first, network.stacked))
            first += len(learners)

    def is_in_step(self) -> bool:
        """Runs that share an update drift apart if one takes a step alone and the others do not."""
        return all(len({self.members[run].step.number for run in each.runs}) == 1 for each in self._updates)

    def step(self) -> list[Result]:
        started, members, stacked = time.monotonic(), self.members, self._network.stacked
        for run, member in enumerate(members):
            if member.learner.copy_back is None:
                stacked.take(run)
                member.learner.copy_back = partial(stacked.give_back, run)
        outputs, losses = self._network.differentiate([member.step.batch for member in members])
        values = losses.tolist()
        for member, loss in zip(members, values, strict=True):
            if not math.isfinite(loss):
                member.learner.refresh()  # Its diagnosis needs the weights that gave this loss.
        for update in self._updates:
            update.apply(members[update.runs[0]].step.lr)
        share = (time.monotonic() - started) / len(members)
        return [Result(own, loss, share) for own, loss in zip(outputs, values, strict=True)]


def _formed(members: Sequence[Member], kind: Hashable) -> Stack | None:
    if len(members) < 2:
        return None
    models, loss = [member.learner.model for member in members], members[0].learner.loss
    if (key := (kind, len(members))) not in _WIDENABLE:
        _WIDENABLE[key] = parts_to_widen(models, loss, [member.step.batch for member in members])
    if (wide := _WIDENABLE[key]) is not None:
        return Stack(StackedNetwork(models, loss, [member.stream for member in members], wide), members)
    for member in members:
        member.channel.log(
            f"These {len(members)} runs take their steps one by one, since stacking would round differently."
        )
    return None
