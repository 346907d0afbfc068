"""What every task has.

Planning calls the class methods, without torch. Training, the diagnosis and predictions all score by an
instance.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from normlab.errors import Fault
from normlab.records import ConfusionMatrix, Evaluation, Jackknife
from normlab.scores.formulas import (
    Array,
)
from normlab.scores.metrics import (
    METRICS,
    Metric,
)
from normlab.spec.facts import DataFacts
from normlab.spec.lazy import Tensor, torch
from normlab.spec.registry import Registry

if TYPE_CHECKING:
    from normlab.spec.training import Training

JACKKNIFE_GROUPS = 32
MOST_MISTAKES = 12
CLASS_OPTIONS = ("class_weights", "label_smoothing", "tune_thresholds")


class Task(ABC):
    type: ClassVar[str]
    """What an upload's `task` calls it."""
    reads_labels_as: ClassVar[Literal["classification", "regression"]]
    class_options: ClassVar[tuple[str, ...]] = ()
    """Which of `CLASS_OPTIONS` it takes."""
    metrics: ClassVar[tuple[Metric, ...]]
    """The first is the default."""
    output_name: ClassVar[str] = "prediction"
    """In an ONNX file."""

    baseline_name: ClassVar[str | None] = None
    """Unless it is the commonest class or the mean."""

    baseline_output: Tensor
    """The row of outputs of a model that ignores its input: the train split's class shares, or its mean."""
    thresholds: list[float] | None = None
    """By which it turns outputs into classes. They belong to one set of weights."""

    def __init_subclass__(cls) -> None:
        METRICS.update({metric.name: metric for metric in getattr(cls, "metrics", ())})

    def __init__(
        self, data: DataFacts, training: "Training", train_targets: Array | None = None, device: Any = "cpu"
    ) -> None:
        """`train_targets` and `device` are given in training, and not for predictions."""
        self.data = data
        self.metric = self.deciding_metric(training, data)
        """The one that decides which weights are the best."""
        self.batch_metric = self.followed_metric()
        self.condensed_width = self.outputs(data)

    @classmethod
    def outputs(cls, data: DataFacts) -> int:
        """The width of a network's output."""
        return 1

    @classmethod
    def followed_metric(cls) -> Metric:
        """The one that is followed over the training batches, beside the loss."""
        return cls.metrics[0]

    @classmethod
    def deciding_metric(cls, training: "Training", data: DataFacts) -> Metric:
        return METRICS[training.metric] if training.metric else cls.metrics[0]

    @classmethod
    def faults(cls, training: "Training", data: DataFacts) -> Iterator[Fault]:
        """The training options that it refuses."""
        if (metric := cls.deciding_metric(training, data)) not in cls.metrics:
            yield Fault(
                place="training.metric",
                message=f"{metric.name} does not apply, since the dataset's task is {cls.type}; "
                f"use one of {', '.join(each.name for each in cls.metrics)}",
            )
        for name in CLASS_OPTIONS:
            if getattr(training, name) and name not in cls.class_options:
                message = f"needs classes, and the dataset's task is {cls.type}; remove it"
                yield Fault(place=f"training.{name}", message=message)

    @abstractmethod
    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over a batch."""

    @abstractmethod
    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What the score `loss` is the mean of. It has no label smoothing and no class weights."""

    def condense(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What `scores` and `inspect` need of each sample's outputs, in a row."""
        return outputs

    @abstractmethod
    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        """All that are defined, or at least the `only` one, from condensed outputs and targets on the CPU."""

    def tuned(self, outputs: Tensor, targets: Tensor) -> Self:
        """With the thresholds that suit these outputs, if the run tunes any."""
        return self

    def with_thresholds(self, thresholds: list[float] | None) -> Self:
        task = copy.copy(self)
        task.thresholds = thresholds
        return task

    def score(self, outputs: Tensor, targets: Tensor, metric: Metric | None = None) -> float:
        """The deciding metric, or another. NaN where these targets leave it undefined."""
        name = (metric or self.metric).name
        return self.scores(outputs, targets, name).get(name, math.nan)

    def jackknife(self, outputs: Tensor, targets: Tensor) -> Jackknife | None:
        """None where leaving some samples out leaves the score undefined, as with a single positive one."""
        if len(targets) < 2:
            return None
        groups = self._jackknife_groups(len(targets))
        count = int(groups.max()) + 1
        scores = [self.score(outputs[groups != each], targets[groups != each]) for each in range(count)]
        return Jackknife(samples=len(targets), scores=scores) if all(map(math.isfinite, scores)) else None

    def _jackknife_groups(self, samples: int) -> Tensor:
        # RandomState's stream never changes, so the runs of different releases still share their groups.
        return torch.from_numpy(np.random.RandomState(0).permutation(samples) % JACKKNIFE_GROUPS)

    def naive_models(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """From inputs to outputs, by name. If there are any, the best on validation is the run's baseline."""
        return {}

    def baseline(self, targets: Tensor) -> dict[str, float]:
        return self.with_thresholds(None).scores(self._baseline_outputs(targets), targets)

    def gain_error(self, outputs: Tensor, targets: Tensor, naive: Tensor | None = None) -> float | None:
        """The standard error of the score's gain over the baseline, or over a naive model's outputs."""
        own = self.jackknife(outputs, targets)
        others = self._baseline_outputs(targets) if naive is None else naive
        base = self.with_thresholds(None).jackknife(others, targets)
        if own is None or base is None:
            return None
        gains = np.subtract(own.scores, base.scores)
        return math.sqrt((len(gains) - 1) * gains.var())

    def _baseline_outputs(self, targets: Tensor) -> Tensor:
        return self.condense(self.baseline_output.expand(len(targets), -1), targets)

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """A class or a quantity for each sample."""

    @abstractmethod
    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """A sum over samples of whole numbers, so that tallies add up to the same bits in any grouping."""

    @abstractmethod
    def batch_score(self, mean_tally: Tensor) -> Tensor:
        """The `batch_metric` of samples with this tally each."""

    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, ConfusionMatrix | None]:
        """Where a split's predictions go wrong."""
        return Evaluation(), None

    def prediction_columns(self, outputs: Array) -> dict[str, list[Any]]:
        """What a user gets for these outputs, by column. The first is `prediction`."""
        return {"prediction": decimals(self.predict(torch.from_numpy(outputs)))}


TASKS = Registry[Task]()


def task_of(data: DataFacts) -> type[Task]:
    return TASKS[data.task]


def decimals(values: Tensor) -> list[float]:
    """By way of text, 39.1 in float32 stays 39.1 and does not become 39.099998474121094."""
    return [float(text) for text in values.numpy().astype(str).tolist()]
