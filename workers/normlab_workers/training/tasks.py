"""What a network's outputs mean: the loss that trains them, and the scores that judge them."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normlab.datasets.format import PreparedDataset
from normlab.records import ConfusionMatrix, Evaluation, Jackknife, Mistake
from normlab.scores.formulas import (
    ClassChoices,
    ClassPredictions,
    class_scores,
    f1_of_always,
    regression_scores,
    tuned_thresholds,
)
from normlab.scores.metrics import (
    AUC,
    AVERAGE_PRECISION,
    MOST_RANKED_CLASSES,
    TASK_METRICS,
    Metric,
    positive_class,
)
from normlab.spec import Training
from normlab.spec.defaults import deciding_metric, tunes_thresholds
from normlab.spec.training import class_weights

JACKKNIFE_GROUPS = 32
MOST_CURVES = 6
MOST_POINTS = 1000
MOST_MISTAKES = 12
LOGITS_AT_ONCE = 2**20


class Task(ABC):
    baseline_output: Tensor
    """The row of outputs of a model that ignores its input: the train split's class shares, or its mean."""
    thresholds: list[float] | None = None
    """By which it turns outputs into classes. They belong to one set of weights."""

    def __init__(self, dataset: PreparedDataset, training: Training) -> None:
        self.metric = deciding_metric(training, dataset.manifest.facts())
        """The one that decides which weights are the best."""
        self.batch_metric = TASK_METRICS[dataset.manifest.task][0]
        """The one that is followed over the training batches."""
        self.condensed_width = dataset.manifest.facts().outputs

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

    @abstractmethod
    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, ConfusionMatrix | None]:
        """Where a split's predictions go wrong."""


def task_for(dataset: PreparedDataset, training: Training, device: torch.device) -> Task:
    if dataset.manifest.task == "regression":
        return Regression(dataset, training)
    has_many = len(dataset.manifest.classes) > MOST_RANKED_CLASSES
    return (ManyClasses if has_many else Classification)(dataset, training, device)


class Classification(Task):
    """The outputs are a logit for each class."""

    def __init__(self, dataset: PreparedDataset, training: Training, device: torch.device) -> None:
        super().__init__(dataset, training)
        self._names = dataset.manifest.classes
        self._positive = positive_class(dataset.manifest.facts().class_counts)
        self._smoothing = training.label_smoothing
        self._tunes_thresholds = tunes_thresholds(training, dataset.manifest.facts())
        self._train_counts = counts = np.bincount(dataset.train.y, minlength=len(self._names))
        weights = class_weights(training, self._names, counts.tolist())
        self._weights = None if weights is None else torch.tensor(weights, device=device)
        # Half a row for a class that the train split lacks keeps the baseline's loss finite.
        self.baseline_output = torch.from_numpy(np.log(counts.clip(min=0.5) / counts.sum()))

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

    def _seen(self, outputs: Tensor, targets: Tensor) -> ClassChoices:
        return ClassPredictions(outputs.numpy(), targets.numpy(), self._positive, self.thresholds)


class ManyClasses(Classification):
    """A split's logits could take gigabytes, so a sample keeps only its choice, loss and confidence."""

    def __init__(self, dataset: PreparedDataset, training: Training, device: torch.device) -> None:
        super().__init__(dataset, training, device)
        self.condensed_width = 3

    def condense(self, outputs: Tensor, targets: Tensor) -> Tensor:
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
        predicted, losses, confidences = outputs.numpy().T
        return ClassChoices(
            targets.numpy(), predicted.astype(np.int64), losses, confidences, len(self._names)
        )


class Regression(Task):
    """The one output is the quantity, in the data's units. The loss is taken in standard deviations."""

    TALLY_UNIT = 2.0**-30
    """Of a squared error, as a share of the target's variance."""

    def __init__(self, dataset: PreparedDataset, training: Training) -> None:
        super().__init__(dataset, training)
        target = dataset.manifest.target
        assert target is not None
        self._std = target.std
        self.baseline_output = torch.tensor([target.mean], dtype=torch.float64)

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs.squeeze(1), targets).mean()

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._squared_errors(outputs.squeeze(1), targets).sum()

    def scores(self, outputs: Tensor, targets: Tensor, only: str | None = None) -> dict[str, float]:
        return regression_scores(self.predict(outputs).numpy(), targets.numpy(), self._std)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.detach().squeeze(1)

    def tally(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (self._squared_errors(predictions, targets).double() / self.TALLY_UNIT).round().sum()

    def batch_score(self, mean_tally: Tensor) -> Tensor:
        return (mean_tally * self.TALLY_UNIT).sqrt() * self._std

    def inspect(self, outputs: Tensor, targets: Tensor) -> tuple[Evaluation, None]:
        predictions = self.predict(outputs)
        worst = (predictions - targets).abs().argsort(descending=True, stable=True)[:MOST_MISTAKES]
        spread = torch.arange(0, len(targets), math.ceil(len(targets) / (MOST_POINTS - MOST_MISTAKES)))
        shown = torch.cat([worst, spread]).unique()
        evaluation = Evaluation(
            true=[_decimal(value) for value in targets[shown]],
            predicted=[_decimal(value) for value in predictions[shown]],
            worst=[
                Mistake(index=index, true=_decimal(targets[index]), predicted=_decimal(predictions[index]))
                for index in worst.tolist()
            ],
        )
        return evaluation, None

    def _squared_errors(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return ((predictions - targets) / self._std).square()


def _decimal(value: Tensor) -> float:
    """By way of text, 39.1 in float32 stays 39.1 and does not become 39.099998474121094."""
    return float(str(value.numpy()))
