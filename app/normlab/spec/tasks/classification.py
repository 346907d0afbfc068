"""One class for each sample."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from normlab.errors import Fault
from normlab.records import ConfusionMatrix, Evaluation, Mistake
from normlab.scores.formulas import (
    Array,
    ClassChoices,
    ClassPredictions,
    class_scores,
    f1_of_always,
    predicted_classes,
    tuned_thresholds,
)
from normlab.scores.metrics import (
    ACCURACY,
    AUC,
    AVERAGE_PRECISION,
    BALANCED_ACCURACY,
    F1,
    LOSS,
    MOST_RANKED_CLASSES,
    RANKING_METRICS,
    Metric,
    is_imbalanced,
    positive_class,
)
from normlab.spec.base import fold, nearest
from normlab.spec.facts import DataFacts
from normlab.spec.lazy import Tensor, functional, torch
from normlab.spec.short_names import shorten
from normlab.spec.tasks.base import CLASS_OPTIONS, MOST_MISTAKES, TASKS, Task

if TYPE_CHECKING:
    from normlab.spec.training import Training

MOST_CURVES = 6
LOGITS_AT_ONCE = 2**20
# A rarer class may well be missing from the validation split, which leaves its average precision undefined.
FEWEST_RANKED_ROWS = 10


@TASKS.register
class Classification(Task):
    """The outputs are a logit for each class."""

    type = reads_labels_as = "classification"
    metrics = (ACCURACY, BALANCED_ACCURACY, F1, AUC, AVERAGE_PRECISION, LOSS)
    class_options = CLASS_OPTIONS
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
