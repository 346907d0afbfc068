"""Measures a model's activations every so many steps, reports some of that, and watches for instability."""

import math
import re
import time
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from normlab.diagnosis import Finding
from normlab.diagnosis.measuring.activations import ActivationProbe, Reading
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.rules.stability import READINGS_AROUND_A_SPIKE, Activations, Stability
from normlab.schema.events import ActivationsRecorded
from normlab.tracking.host_copies import HostCopies
from normlab.tracking.outbox import Outbox

# The steps between two readings. Within these bounds, the probe's own clock, which sees about half of
# their cost, shows this share of the time.
SHORTEST_GAP, LONGEST_GAP, SHARE_OF_TIME = 25, 500, 0.005
# The gap between those that are reported is this share of the steps so far.
REPORTED_GAP = 1 / 30
# A compiled model shows nothing to hooks.
MOST_EMPTY_READINGS = 3

_WORDS_OF_THE_LOSS = {"loss", "train", "training", "total", "batch", "step"}


class Readings:
    def __init__(
        self,
        model: nn.Module,
        norms: Sequence[Norm],
        copies: HostCopies,
        outbox: Outbox,
        report: Callable[[Finding], None],
    ) -> None:
        self._probe, self._stability = ActivationProbe(model, norms), Stability()
        self._copies, self._outbox, self._report = copies, outbox, report
        self._steps = self._empty_readings = self._findings = 0
        # Not the first step, in which a model may be compiled: the hooks would become part of its graph.
        self._next_reading, self._next_report = 2, 0.0
        self._is_reading = False
        self._last_reading = time.perf_counter(), 0
        self._least_seconds = math.inf
        self._loss_name: str | None = None

    def is_the_loss(self, name: str) -> bool:
        """Whether this series is the training loss: the first that is logged under such a name."""
        if self._loss_name is None:
            words = set(re.findall("[a-z]+", name.lower()))
            self._loss_name = name if "loss" in words and words <= _WORDS_OF_THE_LOSS else None
        return name == self._loss_name

    def add_loss(self, step: int, loss: float) -> None:
        self._stability.add_loss(step, loss)
        if self._empty_readings >= MOST_EMPTY_READINGS:
            self._stability.conclude()
        self._pass_on_findings()

    def after_step(self, step: int) -> None:
        self._steps += 1
        if self._is_reading:
            # A loop that logs by the epoch has taken more steps than it says.
            self._read(max(step, self._steps))
        is_due = self._steps + 1 >= self._next_reading or self._stability.wants_reading
        if is_due and self._empty_readings < MOST_EMPTY_READINGS:
            self._is_reading = True
            self._probe.start()

    def pause(self) -> None:
        """Takes the hooks off the model, until the next step has ended."""
        self._is_reading = False
        self._probe.stop()

    def conclude(self) -> None:
        self._stability.conclude()
        self._pass_on_findings()
        self._send(list(self._stability.readings)[-1:])

    def _read(self, step: int) -> None:
        self.pause()
        if (reading := self._probe.take()) is None:
            self._empty_readings += 1  # With several optimizers, only one of their steps follows a pass.
            return
        self._copies.request(reading.values, partial(self._receive, step, reading))
        self._empty_readings, self._next_reading = 0, self._steps + self._gap()

    def _gap(self) -> int:
        (then, steps_then), now = self._last_reading, time.perf_counter()
        self._last_reading = now, self._steps
        self._least_seconds = min(self._least_seconds, self._probe.seconds)
        gap = affordable_gap(self._least_seconds, (now - then) / (self._steps - steps_then))
        # Much changes in the first steps, so the gap starts small and at most doubles the steps so far.
        return min(gap, max(self._steps, 8))

    def _receive(self, step: int, reading: Reading, values: Tensor) -> None:
        layers = reading.named(values)
        self._stability.add_reading(step, layers)
        if step >= self._next_report:
            self._next_report = step * (1 + REPORTED_GAP)
            self._send([(step, layers)])
        self._pass_on_findings()

    def _pass_on_findings(self) -> None:
        for finding in self._stability.findings[self._findings :]:
            self._findings += 1
            self._send(list(self._stability.readings)[-READINGS_AROUND_A_SPIKE - 1 :])
            self._report(finding)

    def _send(self, readings: Sequence[tuple[int, Activations]]) -> None:
        for step, layers in readings:
            self._outbox.add_event(partial(ActivationsRecorded, step=step, layers=layers))


def affordable_gap(reading_seconds: float, step_seconds: float) -> int:
    return min(max(math.ceil(reading_seconds / step_seconds / SHARE_OF_TIME), SHORTEST_GAP), LONGEST_GAP)
