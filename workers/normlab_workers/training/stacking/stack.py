"""Trains several runs in step, and takes stretches of their ordinary steps all at once."""

import itertools
import math
import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from normlab.spec.stacking import step_shape
from normlab_workers.protocol import Train
from normlab_workers.runtime.channel import Channel
from normlab_workers.training.attempt import explained
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.stacking.member import Member, Result
from normlab_workers.training.stacking.network import StackedNetwork, by_step
from normlab_workers.training.stacking.trial_step import parts_to_widen
from normlab_workers.training.stacking.updates import SharedUpdate

# A request to stop waits for the end of a stretch.
STRETCH_SECONDS = 0.2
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
        results = stack.stretch() if stack else [None] * width


class Stack:
    def __init__(self, network: StackedNetwork, members: Sequence[Member]) -> None:
        self.members, self._network, self._updates, first = members, network, [], 0
        for _, alike in itertools.groupby(members, lambda each: (each.learner.training, each.trainer.step)):
            learners = [member.learner for member in alike]
            self._updates.append(SharedUpdate(learners, first, network.stacked))
            first += len(learners)

    def is_in_step(self) -> bool:
        """Runs that share an update drift apart if one takes a step alone and the others do not."""
        return all(len({self.members[run].trainer.step for run in each.runs}) == 1 for each in self._updates)

    def stretch(self) -> list[Result]:
        """Takes steps until one of the runs needs its turn. Until then, no run does anything alone."""
        started, members, stacked = time.monotonic(), self.members, self._network.stacked
        for run, member in enumerate(members):
            if member.learner.copy_back is None:
                stacked.take(run)
                member.learner.copy_back = partial(stacked.give_back, run)
        count, size = min(member.ahead for member in members), members[0].learner.training.batch_size
        batches = [each.trainer.setup.batches.stretch(each.trainer.step + 1, count) for each in members]
        inputs, targets = by_step(batches, count)
        outputs, losses = list[Tensor](), list[list[float]]()
        for taken in range(1, count + 1):
            own_outputs, own_losses = self._step(taken, inputs[taken - 1], targets[taken - 1], taken == count)
            outputs.append(own_outputs)
            losses.append(own_losses)
            if not all(map(math.isfinite, own_losses)) or time.monotonic() > started + STRETCH_SECONDS:
                break
        rows, share = len(losses) * size, (time.monotonic() - started) / len(members)
        return [
            Result(Batch(batch.inputs[:rows], batch.targets[:rows], rows), own, list(own_losses), share)
            for batch, own, own_losses in zip(
                batches, torch.cat(outputs, 1), zip(*losses, strict=True), strict=True
            )
        ]

    def _step(
        self, number: int, inputs: Tensor, targets: Tensor, is_last: bool
    ) -> tuple[Tensor, list[float]]:
        """`number` counts from 1 in its stretch, of which only the last step can be watched."""
        trainers = [member.trainer for member in self.members]
        watched = {
            run: each for run, each in enumerate(trainers) if is_last and each.is_watched(each.step + number)
        }
        # Before the pass, since a batch is compared with the running values that it met.
        models = {run: each.model for run, each in watched.items()}
        if watched:
            self._network.taps.open()
        outputs, losses = self._network.differentiate(inputs, targets)
        if watched:
            with ExitStack() as hooks:
                for each in watched.values():
                    hooks.enter_context(each.watching(each.step + number))
                self._network.taps.show(models, len(trainers))
        values: list[float] = losses.tolist()
        for member, loss in zip(self.members, values, strict=True):
            if not math.isfinite(loss):
                member.learner.leave_stack()  # Its diagnosis needs the weights that gave this loss.
        for update in self._updates:
            first = trainers[update.runs[0]]
            update.apply(first.lr_at(first.step + number))
        return outputs, values


def _formed(members: Sequence[Member], kind: Hashable) -> Stack | None:
    for member in members:
        member.learner.leave_stack()
    if len(members) < 2:
        return None
    models, loss = [member.learner.model for member in members], members[0].learner.loss
    if (key := (kind, len(members))) not in _WIDENABLE:
        _WIDENABLE[key] = parts_to_widen(
            models, loss, [member.trainer.next_step().batch for member in members]
        )
    if (wide := _WIDENABLE[key]) is not None:
        norms = [each.name for each in members[0].trainer.setup.plan.walk() if each.is_norm]
        return Stack(StackedNetwork(models, loss, [each.stream for each in members], wide, norms), members)
    for member in members:
        member.channel.log(
            f"These {len(members)} runs take their steps one by one, since stacking would round differently."
        )
    return None
