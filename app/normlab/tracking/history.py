"""The normalization layers' statistics through a run, and the step at which they stop being finite."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from normlab.diagnosis import Finding
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.recorder import RECORDED_STEPS
from normlab.records import LayerStatistics
from normlab.schema.events import StatisticsRecorded
from normlab.tracking import messages
from normlab.tracking.host_copies import HostCopies
from normlab.tracking.outbox import Outbox

Place = TypeVar("Place")

# Where the length of the run is not known, the gap between records is this share of the steps so far.
GROWING_GAP = 1 / 8


class History:
    def __init__(
        self,
        norms: Sequence[Norm],
        copies: HostCopies,
        outbox: Outbox,
        total_steps: int | None,
        report: Callable[[Finding], None],
    ) -> None:
        self._norms = norms
        self._stateful = [norm for norm in norms if norm.has_running_statistics]
        self._copies, self._outbox, self._report = copies, outbox, report
        self._total_steps = total_steps or 0
        self._first_step: int | None = None
        self._next_step = 1
        self._all_finite = True

    def record_if_due(self, step: int) -> None:
        if step < self._next_step:
            return
        self._first_step = self._first_step or step
        if step < self._total_steps:
            self._next_step = step + math.ceil(self._total_steps / RECORDED_STEPS)
        else:
            self._next_step = step + 1 + int((step - self._first_step) * GROWING_GAP)
        self.record(step)

    @torch.no_grad()
    def record(self, step: int) -> None:
        """The training thread only starts one copy for each device. The lists are made by the outbox's."""
        layers = [(norm, norm.per_channel_tensors()) for norm in _readable(self._norms) if norm.channels]
        rows = [LayerStatistics(layer=n.name, type=n.type, channels=n.channels, series={}) for n, _ in layers]
        parts = [
            ((row, name), tensor)
            for row, (_, tensors) in zip(rows, layers, strict=True)
            for name, tensor in tensors.items()
        ]
        arrived: list[tuple[list[tuple[LayerStatistics, str]], Tensor]] = []
        groups = list(_joined_by_device(parts))

        def make_event() -> StatisticsRecorded:
            for places, values in arrived:
                vectors = values.split([row.channels for row, _ in places])
                for (row, name), vector in zip(places, vectors, strict=True):
                    row.series[name] = vector.tolist()
            return StatisticsRecorded(step=step, layers=rows)

        def receive(places: list[tuple[LayerStatistics, str]], values: Tensor) -> None:
            arrived.append((places, values))
            if len(arrived) == len(groups):
                self._outbox.add_event(make_event)

        for places, joined in groups:
            self._copies.request(joined, partial(receive, places))

    @torch.no_grad()
    def check_finite(self, step: int) -> None:
        if not self._all_finite:
            return
        parts = [
            ((norm.name, tensor.numel()), tensor)
            for norm in self._stateful
            for tensor in (norm.module.running_mean, norm.module.running_var)
            if type(tensor) is Tensor and not tensor.is_meta
        ]
        for places, joined in _joined_by_device(parts):
            self._copies.request(joined, partial(self._judge, step, places))

    def _judge(self, step: int, places: list[tuple[str, int]], values: Tensor) -> None:
        finite = np.isfinite(values.numpy())
        if self._all_finite and not finite.all():
            self._all_finite = False
            vectors = np.split(finite, np.cumsum([size for _, size in places])[:-1])
            broken = (name for (name, _), vector in zip(places, vectors, strict=True) if not vector.all())
            self._report(messages.statistics_not_finite(list(dict.fromkeys(broken)), step))


def _readable(norms: Sequence[Norm]) -> Iterator[Norm]:
    """Not a lazy layer before its first batch, nor one whose tensors are sharded: reading those waits."""
    for norm in norms:
        tensors = [*norm.module.parameters(recurse=False), *norm.module.buffers(recurse=False)]
        if all(
            type(each) in (Tensor, nn.Parameter) and each.numel() and not each.is_meta for each in tensors
        ):
            yield norm


def _joined_by_device(parts: Sequence[tuple[Place, Tensor]]) -> Iterator[tuple[list[Place], Tensor]]:
    by_device = defaultdict(list)
    for place, tensor in parts:
        by_device[tensor.device].append((place, tensor if tensor.dim() == 1 else tensor.flatten()))
    for group in by_device.values():
        yield [place for place, _ in group], torch.cat([tensor for _, tensor in group]).float()
