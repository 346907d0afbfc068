"""What a network's outputs mean. A task owns its loss, its scores, its baseline and what a prediction is.

Planning calls the class methods, without torch. Training, the diagnosis and predictions all score by an
instance.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from normlab.errors import Fault
from normlab.records import ConfusionMatrix, Evaluation, Jackknife, Mistake
from normlab.scores.formulas import (
    Array,
    ClassChoices,
    ClassPredictions,
    class_scores,
    f1_of_always,
    predicted_classes,
    regression_scores,
    tuned_thresholds,
)
from normlab.scores.metrics import (
    ACCURACY,
    AUC,
    AVERAGE_PRECISION,
    BALANCED_ACCURACY,
    F1,
    LOSS,
    MAE,
    METRICS,
    MOST_RANKED_CLASSES,
    R2,
    RANKING_METRICS,
    RMSE,
    Metric,
    is_imbalanced,
    positive_class,
)
from normlab.spec.base import fold, nearest
from normlab.spec.facts import DataFacts
from normlab.spec.lazy import Tensor, functional, torch
from normlab.spec.registry import Registry
from normlab.spec.short_names import shorten

if TYPE_CHECKING:
    from normlab.spec.training import Training

JACKKNIFE_GROUPS = 32
MOST_CURVES = 6
MOST_POINTS = 1000
MOST_MISTAKES = 12
LOGITS_AT_ONCE = 2**20
# A rarer class may well be missing from the validation split, which leaves its average precision undefined.
FEWEST_RANKED_ROWS = 10


class Task(ABC):
    type: ClassVar[str]
    """What an upload's `task` calls it."""
    reads_labels_as: ClassVar[Literal["classification", "regression"]]
    metrics: ClassVar[tuple[Metric, ...]]
    """The first is the default, and is followed over the training batches."""
    output_name: ClassVar[str] = "prediction"
    """In an ONNX file."""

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
        self.batch_metric = self.metrics[0]
        self.condensed_width = self.outputs(data)

    @classmethod
    def outputs(cls, data: DataFacts) -> int:
        """The width of a network's output."""
        return 1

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
        for name in () if data.classes else ("class_weights", "label_smoothing", "tune_thresholds"):
            if getattr(training, name):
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
        count = min(JACKKNIFE_GROUPS, len(targets))
        if count < 2:
            return None
        # RandomState's stream never changes, so the runs of different releases still share their groups.
        groups = torch.from_numpy(np.random.RandomState(0).permutation(len(targets)) % count)
        scores = [self.score(outputs[groups != each], targets[groups != each]) for each in range(count)]
        return Jackknife(samples=len(targets), scores=scores) if all(map(math.isfinite, scores)) else None

    def baseline(self, targets: Tensor) -> dict[str, float]:
        return self.with_thresholds(None).scores(self._baseline_outputs(targets), targets)

    def gain_error(self, outputs: Tensor, targets: Tensor) -> float | None:
        """The standard error of the score's gain over the baseline, on the same samples."""
        own = self.jackknife(outputs, targets)
        base = self.with_thresholds(None).jackknife(self._baseline_outputs(targets), targets)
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
        return {"prediction": _decimals(self.predict(torch.from_numpy(outputs)))}


TASKS = Registry[Task]()


def task_of(data: DataFacts) -> type[Task]:
    return TASKS[data.task]


@TASKS.register
class Classification(Task):
    """The outputs are a logit for each class."""

    type = reads_labels_as = "classification"
    metrics = (ACCURACY, BALANCED_ACCURACY, F1, AUC, AVERAGE_PRECISION, LOSS)
    output_name = "logits"

    def __init__(
        self, data: DataFacts, training: "Training", train_targets: Array | None = None, device: Any = "cpu"
    ) -> None:
        super().__init__(data, training)
        self._names = list(data.class_names)
        self._positive = positive_class(data.class_counts)
        self._smoothing = training.label_smoothing
        self._tunes_thresholds = tunes_thresholds(training, data)
        self._train_counts = counts = np.array(
            data.class_counts if train_targets is None else np.bincount(train_targets, minlength=data.classes)
        )
        weights = class_weights(training, self._names, counts.tolist())
        self._weights = None if weights is None else torch.tensor(weights, device=device)
        # Half a row for a class that the train split lacks keeps the baseline's loss finite.
        self.baseline_output = torch.from_numpy(np.log(counts.clip(min=0.5) / counts.sum()))
        # With many classes, a split's logits could take gigabytes.
        self._is_condensed = data.classes > MOST_RANKED_CLASSES
        self.condensed_width = 3 if self._is_condensed else data.classes

    @classmethod
    def outputs(cls, data: DataFacts) -> int:
        return data.classes

    @classmethod
    def deciding_metric(cls, training: "Training", data: DataFacts) -> Metric:
        """Accuracy would reward a model that never predicts a rare class."""
        if training.metric or not is_imbalanced(data.class_counts):
            return super().deciding_metric(training, data)
        can_rank = data.classes == 2 and min(data.class_counts) >= FEWEST_RANKED_ROWS
        return AVERAGE_PRECISION if can_rank else BALANCED_ACCURACY

    @classmethod
    def faults(cls, training: "Training", data: DataFacts) -> Iterator[Fault]:
        yield from super().faults(training, data)
        if data.classes > MOST_RANKED_CLASSES:
            limit = f"for up to {MOST_RANKED_CLASSES:,} classes, and the data has {data.classes:,}"
            if training.metric in RANKING_METRICS:
                message = f"{training.metric} is measured {limit}; use balanced_accuracy or f1"
                yield Fault(place="training.metric", message=message)
            if training.tune_thresholds:
                message = f"works {limit}; use class_weights: balanced"
                yield Fault(place="training.tune_thresholds", message=message)
        if isinstance(training.class_weights, dict):
            yield from _class_weight_faults(training.class_weights, data)

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._weights is None:
            return functional.cross_entropy(outputs, targets, label_smoothing=self._smoothing)
        # PyTorch's weighted mean divides by the batch's weights, which cancels them in a small batch.
        losses = functional.cross_entropy(outputs, targets, label_smoothing=self._smoothing, reduction="none")
        return (losses * self._weights[targets]).mean()

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="sum")

    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        seen = self._seen(outputs, targets)
        return seen.scores() if only in (None, AUC.name, AVERAGE_PRECISION.name) else seen.counted_scores()

    def tuned(self, outputs: Tensor, targets: Tensor) -> Self:
        if not self._tunes_thresholds:
            return self
        return self.with_thresholds(
            tuned_thresholds(
                outputs.numpy(), targets.numpy(), self.metric.name, self._train_counts, self._positive
            )
        )

    def baseline(self, targets: Tensor) -> dict[str, float]:
        if self._tunes_thresholds and self._positive is not None:
            return super().baseline(targets) | f1_of_always(self._positive, targets.numpy())
        return super().baseline(targets)

    def predict(self, outputs: Tensor) -> Tensor:
        return (outputs - outputs.new_tensor(self.thresholds).log() if self.thresholds else outputs).argmax(1)

    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions == targets).sum(dtype=torch.float64)

    def batch_score(self, mean_tally: Tensor) -> Tensor:
        return mean_tally

    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, ConfusionMatrix]:
        names, seen = self._names, self._seen(outputs, targets)
        wrong = np.flatnonzero(seen.predicted != seen.labels)
        worst = wrong[np.argsort(-seen.losses[wrong], kind="stable")[:MOST_MISTAKES]]
        confusion = seen.confusion(names)
        evaluation = Evaluation(
            classes=class_scores(confusion),
            positive_class=None if self._positive is None else names[self._positive],
            thresholds=dict(zip(names, self.thresholds, strict=True)) if self.thresholds else {},
            curves=seen.curves(names, MOST_CURVES),
            worst=[
                Mistake(
                    index=index,
                    true=names[seen.labels[index]],
                    predicted=names[seen.predicted[index]],
                    probability=seen.confidences[index],
                )
                for index in worst.tolist()
            ],
        )
        return evaluation, confusion

    def prediction_columns(self, outputs: Array) -> dict[str, list[Any]]:
        # In float64, confident rows keep their order instead of all rounding to 1.
        with np.errstate(invalid="ignore"):
            weights = np.exp(outputs.astype(np.float64) - outputs.max(axis=1, keepdims=True))
        probabilities = (weights / weights.sum(axis=1, keepdims=True)).T.tolist()
        chosen = predicted_classes(outputs, self.thresholds).tolist()
        return {
            "prediction": [self._names[each] for each in chosen],
            **{f"probability_{name}": each for name, each in zip(self._names, probabilities, strict=True)},
        }

    def condense(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """With many classes, a sample keeps only its choice, its loss and its confidence."""
        if not self._is_condensed:
            return outputs

        def choices(logits: Tensor, labels: Tensor) -> Tensor:
            log_probabilities, predicted = logits.log_softmax(1), logits.argmax(1)
            true, chosen = log_probabilities.gather(1, torch.stack([labels, predicted], 1)).unbind(1)
            return torch.stack([predicted.to(logits.dtype), -true, chosen.exp()], 1)

        # In parts, because the baseline's outputs are a view of one row.
        rows = max(LOGITS_AT_ONCE // outputs.shape[1], 1)
        condensed = outputs.new_empty(len(outputs), self.condensed_width)
        for part, logits, labels in zip(
            *(each.split(rows) for each in (condensed, outputs, targets)), strict=True
        ):
            part.copy_(choices(logits, labels))
        return condensed

    def _seen(self, outputs: Tensor, targets: Tensor) -> ClassChoices:
        if not self._is_condensed:
            return ClassPredictions(outputs.numpy(), targets.numpy(), self._positive, self.thresholds)
        predicted, losses, confidences = outputs.numpy().T
        return ClassChoices(
            targets.numpy(), predicted.astype(np.int64), losses, confidences, len(self._names)
        )


def tunes_thresholds(training: "Training", data: DataFacts) -> bool:
    if training.tune_thresholds is not None:
        return training.tune_thresholds
    is_needed = is_imbalanced(data.class_counts) and training.metric != ACCURACY.name
    return is_needed and data.classes <= MOST_RANKED_CLASSES


def _class_weight_faults(weights: dict[str, float], facts: DataFacts) -> Iterator[Fault]:
    """A spec's keys have no letter case."""
    known = Counter(str(fold(name)) for name in facts.class_names)
    for name in weights:
        place = f"training.class_weights.{shorten(name)}"
        if not known[name]:
            guess, names = nearest(name, known), shorten(", ".join(facts.class_names), 200)
            remedy = f"did you mean '{shorten(guess)}'?" if guess else f"its classes are {names}"
            yield Fault(place=place, message=f"the dataset has no such class; {remedy}")
        elif known[name] > 1:
            message = (
                "names classes that differ only in letter case; rename them in the data, or use balanced"
            )
            yield Fault(place=place, message=message)
    if not any(weights.get(name, 1) for name in known):
        yield Fault(place="training.class_weights", message="are all 0, which leaves nothing to learn")


def class_weights(training: "Training", names: Sequence[str], counts: Sequence[int]) -> list[float] | None:
    """Scaled so that the mean row has weight 1, which leaves the learning rate its meaning."""
    if training.class_weights is None:
        return None
    if training.class_weights == "balanced":
        weights = [1 / max(count, 1) for count in counts]
    else:
        given = {fold(name): weight for name, weight in training.class_weights.items()}
        weights = [given.get(fold(name), 1.0) for name in names]
    mean = sum(weight * count for weight, count in zip(weights, counts, strict=True)) / sum(counts)
    return [weight / (mean or 1) for weight in weights]


@TASKS.register
class Regression(Task):
    """The one output is the quantity, in the data's units. The loss is taken in standard deviations."""

    type = reads_labels_as = "regression"
    metrics: ClassVar[tuple[Metric, ...]] = (RMSE, MAE, R2, LOSS)

    TALLY_UNIT = 2.0**-30
    """Of a squared error, as a share of the target's variance."""

    def __init__(
        self, data: DataFacts, training: "Training", train_targets: Array | None = None, device: Any = "cpu"
    ) -> None:
        super().__init__(data, training)
        self.baseline_output = torch.full((self.outputs(data),), data.target_mean, dtype=torch.float64)

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs.squeeze(1), targets).mean()

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs.squeeze(1), targets).sum()

    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        return regression_scores(self.predict(outputs).numpy(), targets.numpy(), self.data.target_std)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.detach().squeeze(1)

    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (self._squared_errors(predictions, targets).double() / self.TALLY_UNIT).round().sum()

    def batch_score(self, mean_tally: Tensor) -> Tensor:
        return (mean_tally * self.TALLY_UNIT).sqrt() * self.data.target_std

    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, None]:
        predictions = self.predict(outputs)
        worst = (predictions - targets).abs().argsort(descending=True, stable=True)[:MOST_MISTAKES]
        spread = torch.arange(0, len(targets), math.ceil(len(targets) / (MOST_POINTS - MOST_MISTAKES)))
        shown = torch.cat([worst, spread]).unique()
        evaluation = Evaluation(
            true=_decimals(targets[shown]),
            predicted=_decimals(predictions[shown]),
            worst=[
                Mistake(index=index, true=true, predicted=predicted)
                for index, true, predicted in zip(
                    worst.tolist(), _decimals(targets[worst]), _decimals(predictions[worst]), strict=True
                )
            ],
        )
        return evaluation, None

    def _squared_errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return ((predictions - targets) / self.data.target_std).square()


def _decimals(values: Tensor) -> list[float]:
    """By way of text, 39.1 in float32 stays 39.1 and does not become 39.099998474121094."""
    return [float(text) for text in values.numpy().astype(str).tolist()]
