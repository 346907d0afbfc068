"""Metrics wait here, on the device, until they are sent together."""

import math
from bisect import bisect_right
from collections import defaultdict

import torch
from torch import Tensor

from normlab.records import Series
from normlab_workers.protocol import Progress
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.ranks.group import Ranks

TRAIN_LOSS = "train/loss"


class MetricLog:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._points: dict[str, dict[int, Tensor | float]] = defaultdict(dict)

    def add(self, name: str, step: int, value: Tensor | float) -> None:
        self._points[name][step] = value

    def flush(self) -> None:
        """Sends what has gathered. At a loss that is not finite, the series end and `Diverged` is raised."""
        series = {name: _read(points) for name, points in self._points.items()}
        self._points.clear()
        if not series:
            return
        diverged = _first_non_finite(series.get(TRAIN_LOSS))
        step = diverged.step if diverged else max(points.steps[-1] for points in series.values())
        kept = {name: _up_to(step, points) for name, points in series.items() if points.steps[0] <= step}
        self._channel.send(Progress(step=step, series=kept))
        if diverged:
            raise diverged


class TrainAccuracy:
    """The accuracy over the training batches since it was last read. A step costs one operator."""

    def __init__(self) -> None:
        self._predictions: list[Tensor] = []
        self._labels: list[Tensor] = []
        self._correct: Tensor | int = 0
        self._seen = 0

    def add(self, logits: Tensor, labels: Tensor, samples: int) -> None:
        """`samples` counts the batch over all ranks."""
        self._predictions.append(logits.argmax(1))
        self._labels.append(labels)
        self._seen += samples

    def read(self, ranks: Ranks) -> Tensor:
        accuracy = torch.as_tensor(self._count(ranks), dtype=torch.float64) / self._seen
        self._correct = self._seen = 0
        return accuracy

    def state(self, ranks: Ranks) -> dict[str, Tensor]:
        return {"counts": torch.tensor([int(self._count(ranks)), self._seen])}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._correct, self._seen = state["counts"].tolist()

    def _count(self, ranks: Ranks) -> Tensor | int:
        if self._labels:
            correct = (torch.cat(self._predictions) == torch.cat(self._labels)).sum()
            self._correct = self._correct + ranks.total(correct)
            self._predictions, self._labels = [], []
        return self._correct


def _read(points: dict[int, Tensor | float]) -> Series:
    values = list(points.values())
    tensors = [value for value in values if isinstance(value, Tensor)]
    return Series(steps=list(points), values=torch.stack(tensors).tolist() if tensors else values)


def _first_non_finite(losses: Series | None) -> Diverged | None:
    for step, loss in zip(losses.steps, losses.values, strict=True) if losses else ():
        if not math.isfinite(loss):
            return Diverged(
                step, f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}"
            )
    return None


def _up_to(step: int, series: Series) -> Series:
    end = bisect_right(series.steps, step)
    return Series(steps=series.steps[:end], values=series.values[:end])
