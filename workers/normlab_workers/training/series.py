"""The points of a run's curves wait here, on the device, until they are sent together."""

import math
from bisect import bisect_right
from collections import defaultdict

import torch
from torch import Tensor

from normlab.records import Series
from normlab.spec.tasks import Task
from normlab_workers.protocol import Progress
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.ranks.group import Ranks

TRAIN_LOSS = "train/loss"


class SeriesLog:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._points: dict[str, dict[int, Tensor | float]] = defaultdict(dict)

    def add(self, name: str, step: int, value: Tensor | float) -> None:
        self._points[name][step] = value

    def extend(self, name: str, first_step: int, values: list[float]) -> None:
        if values:
            self._points[name].update(enumerate(values, first_step))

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


class TrainScore:
    """The task's `batch_metric` over the batches since it was last read. A step costs one operator."""

    def __init__(self, task: Task, ranks: Ranks) -> None:
        self.name = f"train/{task.batch_metric.name}"
        self._task, self._ranks = task, ranks
        self._predictions: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._tally: Tensor | float = 0.0
        self._seen = 0

    def add(self, outputs: Tensor, targets: Tensor, samples: int) -> None:
        """`samples` counts the batch over all ranks."""
        self._predictions.append(self._task.predict(outputs))
        self._targets.append(targets)
        self._seen += samples

    def read(self) -> Tensor:
        score = self._task.batch_score(torch.as_tensor(self._total(), dtype=torch.float64) / self._seen)
        self._tally, self._seen = 0.0, 0
        return score

    def state(self) -> dict[str, Tensor]:
        return {"counts": torch.tensor([float(self._total()), self._seen], dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._tally, self._seen = float(state["counts"][0]), int(state["counts"][1])

    def _total(self) -> Tensor | float:
        if self._targets:
            tally = self._task.tally(torch.cat(self._predictions), torch.cat(self._targets))
            self._tally = self._tally + self._ranks.total(tally)
            self._predictions, self._targets = [], []
        return self._tally


def _read(points: dict[int, Tensor | float]) -> Series:
    tensors = {step: value for step, value in points.items() if isinstance(value, Tensor)}
    read = dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True)) if tensors else {}
    return Series(steps=list(points), values=list((points | read).values()))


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
