"""Training that loses its footing: attention logits that grow without bound, and a loss that spikes."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from normlab.diagnosis.findings import Finding
from normlab.text import counted

Activation = Literal["input_rms", "input_max", "gradient_norm", "attention_logit_max"]
Activations = dict[str, dict[Activation, float]]
"""A reading: one step's values for each layer, in the order in which the layers ran."""

# Runs diverge once their logits pass about 10,000 (Wortsman et al., 2023).
LARGE_LOGIT, RISING_LOGIT = 1000, 100
# Some pretrained models have large logits from the start, and train well.
LOGIT_GROWTH = 10

# A spike is so many points in a row above the highest of the last ones, and above their median by both a
# multiple of their spread and a share of what training has gained. One hard batch is none.
SPIKE_POINTS, LOSS_WINDOW, FEWEST_LOSSES = 3, 50, 20
SPIKE_SPREADS, SPIKE_SHARE_OF_GAIN = 4, 0.2

# A layer has moved if it changed by this factor between two readings, and by so many times the usual.
MOVE_FACTOR, MOVE_OVER_USUAL = 1.5, 5
READINGS_AROUND_A_SPIKE, READINGS_KEPT = 4, 16

# Not the gradient, which changes in all layers at once.
_MOVERS: dict[Activation, str] = {
    "attention_logit_max": "largest attention logit",
    "input_rms": "input's RMS",
    "input_max": "largest input",
}
_SPIKE_ADVICE = (
    " If the loss does not come back down, train again from before that step with a lower learning rate, "
    "a longer warm-up or gradient clipping."
)


class _Move(NamedTuple):
    step: int
    layer: str
    what: Activation
    before: float
    after: float


@dataclass
class _Spike:
    step: int
    level: float
    threshold: float
    losses: list[float] = field(default_factory=list)
    has_reading: bool = False


class Stability:
    """Takes a run's losses and readings in the order in which they were made. It finds each fault once."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.readings: deque[tuple[int, Activations]] = deque(maxlen=READINGS_KEPT)
        self._first_logits: dict[str, float] = {}
        self._rising_since: dict[str, int] = {}
        self._losses: deque[float] = deque(maxlen=LOSS_WINDOW)
        self._first_loss: float | None = None
        self._spike: _Spike | None = None

    @property
    def wants_reading(self) -> bool:
        """Whether the loss has jumped since the last one."""
        return self._spike is not None and not self._spike.has_reading

    def add_reading(self, step: int, layers: Activations) -> None:
        self.readings.append((step, layers))
        if not self._has_found("growing_logits"):
            self._judge_logits(step, layers)
        if self._spike:
            self._spike.has_reading = True
            self._report_spike()

    def add_loss(self, step: int, loss: float) -> None:
        if self._has_found("loss_spike") or (self._spike and len(self._spike.losses) >= SPIKE_POINTS):
            return
        spike = self._spike or self._spike_at(step, loss)
        if spike and not loss <= spike.threshold:
            self._spike = spike
            spike.losses.append(loss)
            if spike.has_reading:
                self._report_spike()
            return
        self._spike = None
        self._losses.extend(filter(math.isfinite, [*(spike.losses if spike else ()), loss]))
        if self._first_loss is None and len(self._losses) >= SPIKE_POINTS:
            self._first_loss = median(self._losses)

    def conclude(self) -> None:
        """No further reading will come."""
        self._report_spike()

    def _has_found(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)

    def _judge_logits(self, step: int, layers: Activations) -> None:
        logits = {
            name: each["attention_logit_max"]
            for name, each in layers.items()
            if "attention_logit_max" in each
        }
        for name, logit in logits.items():
            if logit >= max(RISING_LOGIT, LOGIT_GROWTH * self._first_logits.setdefault(name, logit)):
                self._rising_since.setdefault(name, step)
            else:
                self._rising_since.pop(name, None)
        rising = {name: logit for name, logit in logits.items() if name in self._rising_since}
        if max(rising.values(), default=0) >= LARGE_LOGIT:
            first = min(rising, key=lambda name: (self._rising_since[name], -rising[name]))
            since, start = self._rising_since[first], self._first_logits[first]
            self.findings.append(_growing_logits(step, rising, first, since, start))

    def _spike_at(self, step: int, loss: float) -> _Spike | None:
        if len(self._losses) < FEWEST_LOSSES or self._first_loss is None or loss <= max(self._losses):
            return None
        ordered = sorted(self._losses)
        level, high = ordered[len(ordered) // 2], ordered[len(ordered) * 9 // 10]
        rise = max(SPIKE_SPREADS * (high - level), SPIKE_SHARE_OF_GAIN * (self._first_loss - level))
        return _Spike(step, level, max(level + rise, ordered[-1])) if level < self._first_loss else None

    def _report_spike(self) -> None:
        if (spike := self._spike) and len(spike.losses) >= SPIKE_POINTS:
            moves = _moves(list(self.readings)) if spike.has_reading else None
            self.findings.append(_loss_spike(spike, moves))
            self._spike = None


def review(steps: Sequence[int], losses: Sequence[float], readings: dict[int, Activations]) -> list[Finding]:
    """Of a run that has ended. A spike from which it recovered only informs."""
    stability, waiting = Stability(), deque(sorted(readings))
    for step, loss in zip(steps, losses, strict=True):
        stability.add_loss(step, loss)
        while waiting and waiting[0] <= step:
            at = waiting.popleft()
            stability.add_reading(at, readings[at])
    stability.conclude()
    for finding in stability.findings:
        if (
            finding.code == "loss_spike"
            and median(losses[-FEWEST_LOSSES:]) <= finding.evidence["highest_usual_loss"]
        ):
            finding.severity = "info"
            finding.message = f"{finding.message.removesuffix(_SPIKE_ADVICE)} The loss came back down."
    return stability.findings


def _moves(readings: Sequence[tuple[int, Activations]]) -> list[_Move] | None:
    """The earliest first, then in the order in which the layers run. None with too few readings."""
    if len(readings) < 3:
        return None
    moves = []
    for layer, latest in readings[-1][1].items():
        for what in (name for name in _MOVERS if name in latest):
            points = [(step, each[layer][what]) for step, each in readings if what in each.get(layer, {})]
            if (index := _first_jump([value for _, value in points])) is not None:
                moves.append(_Move(points[index][0], layer, what, points[index - 1][1], points[index][1]))
    return sorted(moves, key=lambda move: move.step)


def _first_jump(values: Sequence[float]) -> int | None:
    """Among the last values, the first that leaves the course of the earlier ones for good."""
    logs = [math.log(max(value, 1e-30)) if math.isfinite(value) else 1e3 for value in values]
    changes = [abs(after - before) for before, after in pairwise(logs)]
    for index in range(max(len(logs) - READINGS_AROUND_A_SPIKE, 2), len(logs)):
        usual = median(changes[: index - 1])
        least = max(math.log(MOVE_FACTOR), MOVE_OVER_USUAL * usual)
        if min(changes[index - 1], abs(logs[-1] - logs[index - 1])) > least:
            return index
    return None


def _growing_logits(step: int, rising: dict[str, float], first: str, since: int, start: float) -> Finding:
    message = (
        f"By step {step:,}, attention logits have grown to {max(rising.values()):,.0f}. They rose first in "
        f"{_name(first)}: from {start:.3g} at the start, past {RISING_LOGIT} by step {since:,}, to "
        f"{rising[first]:,.0f}. At such sizes each query attends to one key alone, and training tends to "
        "stall or diverge. Normalize the queries and keys (QK norm), or lower the learning rate."
    )
    evidence = {
        "step": step,
        "since_step": since,
        "largest_logit": max(rising.values()),
        "layers": len(rising),
    }
    return Finding(
        code="growing_logits", severity="warning", layer=first, message=message, evidence=evidence, fix=None
    )


def _loss_spike(spike: _Spike, moves: list[_Move] | None) -> Finding:
    peak = max(spike.losses, key=lambda loss: math.inf if math.isnan(loss) else loss)
    evidence = {"step": spike.step, "loss_before": spike.level, "highest_usual_loss": spike.threshold}
    if moves:
        move, together = moves[0], len({each.layer for each in moves if each.step == moves[0].step}) - 1
        origin = (
            f"The first to move was {_name(move.layer)}: by step {move.step:,}, its {_MOVERS[move.what]} "
            f"had gone from {move.before:.3g} to {move.after:.3g}."
        )
        if together:
            origin += f" It runs before {counted(together, 'other layer')} that had moved by then too."
        evidence["moved_at_step"] = move.step
    elif moves is None:
        origin = "The layers were not measured around that step."
    else:
        origin = "No layer's input moved clearly, so look at the data of those steps and at the last layer."
    message = f"At step {spike.step:,} the loss jumped from about {spike.level:.3g} to {peak:.3g}. "
    message += origin + _SPIKE_ADVICE
    layer = moves[0].layer if moves else None
    return Finding(
        code="loss_spike", severity="warning", layer=layer, message=message, evidence=evidence, fix=None
    )


def _name(layer: str) -> str:
    return f"layer {layer}" if layer else "the model itself"
