"""Takes turns through several training loops, and takes their ordinary steps for them, all at once."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from normlab_workers.runtime.randomness import RandomStream
from normlab_workers.training.stacking.network import StackedNetwork
from normlab_workers.training.stacking.trial_step import parts_to_widen
from normlab_workers.training.stacking.updates import SharedUpdate
from normlab_workers.training.turns import Offer, Stepped, Turns

T = TypeVar("T")

# By the kind of stack, and the number of its runs.
_WIDENABLE: dict[Hashable, frozenset[str] | None] = {}


@dataclass(eq=False)
class Member(Generic[T]):
    turns: Turns[T]
    stream: RandomStream
    log: Callable[[str], None]


def run_together(members: Sequence[Member[T]], kind: Hashable) -> Iterator[tuple[Member[T], T]]:
    """Yields each member as it ends, with its result. Stacks of one `kind` have equal shapes throughout."""
    answers: dict[Member[T], Stepped | None] = dict.fromkeys(members)
    stack, width = None, 0
    while answers:
        offers: dict[Member[T], Offer] = {}
        for member, answer in answers.items():
            try:
                with member.stream:
                    offers[member] = member.turns.send(answer)
            except StopIteration as end:
                yield member, end.value
        if len(offers) != width or (stack and not stack.is_in_step(list(offers.values()))):
            stack, width = _formed(offers, kind), len(offers)
        answers = dict(
            zip(offers, stack.step(list(offers.values())) if stack else [None] * width, strict=True)
        )


class Stack:
    def __init__(self, network: StackedNetwork, offers: Sequence[Offer]) -> None:
        self._network, self._updates, first = network, [], 0
        for _, alike in itertools.groupby(offers, lambda offer: (offer.learner.training, offer.step)):
            learners = [offer.learner for offer in alike]
            self._updates.append(SharedUpdate(learners, first, network.stacked))
            first += len(learners)

    def is_in_step(self, offers: Sequence[Offer]) -> bool:
        """Runs that share an update drift apart if one takes a step alone and the others do not."""
        return all(
            offers[run].step == offers[each.runs[0]].step for each in self._updates for run in each.runs
        )

    def step(self, offers: Sequence[Offer]) -> Sequence[Stepped | None]:
        started, stacked = time.monotonic(), self._network.stacked
        for run, offer in enumerate(offers):
            if not offer.learner.is_lent:
                stacked.take(run)
                offer.learner.lend(partial(stacked.give_back, run))
        outputs, losses = self._network.differentiate([offer.batch for offer in offers])
        values = losses.tolist()
        for offer, loss in zip(offers, values, strict=True):
            if not math.isfinite(loss):
                offer.learner.take_back()  # Its diagnosis needs the weights that gave this loss.
        for update in self._updates:
            update.apply(offers[update.runs[0]].lr)
        share = (time.monotonic() - started) / len(offers)
        return [Stepped(own, loss, share) for own, loss in zip(outputs, values, strict=True)]


def _formed(members: dict[Member[T], Offer], kind: Hashable) -> Stack | None:
    if len(offers := list(members.values())) < 2:
        return None
    models, loss = [offer.learner.model for offer in offers], offers[0].learner.loss
    if (key := (kind, len(offers))) not in _WIDENABLE:
        _WIDENABLE[key] = parts_to_widen(models, loss, [offer.batch for offer in offers])
    if (wide := _WIDENABLE[key]) is not None:
        return Stack(StackedNetwork(models, loss, [member.stream for member in members], wide), offers)
    for member in members:
        member.log(f"These {len(offers)} runs take turns, since one wide network would round differently.")
    return None
