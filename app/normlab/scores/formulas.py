"""Scores from a model's outputs and the true targets. They agree with scikit-learn's.

A score that the targets leave undefined, such as the AUC of a single class, is left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.records import ClassCurves, ClassScores, ConfusionMatrix

Array = NDArray[Any]

CURVE_POINTS = 200
# Of the classes' shares: 0 predicts the likeliest class, and 1 treats all classes as equally common.
SHARE_EXPONENTS = (0, 0.25, 0.5, 0.75, 1)
# Of a difference in logits. A threshold then stays above 0 in float32.
WIDEST_MARGIN = 80


def regression_scores(predictions: Array, targets: Array, target_std: float) -> dict[str, float]:
    """The loss is the mean squared error over `target_std` squared, as training minimizes it."""
    errors = predictions.astype(np.float64) - targets
    squared, variance = float(np.mean(errors**2)), float(targets.var(dtype=np.float64))
    scores = {
        "loss": squared / target_std**2,
        "rmse": math.sqrt(squared),
        "mae": float(np.abs(errors).mean()),
    }
    return scores | {"r2": 1 - squared / variance} if variance else scores


def predicted_classes(logits: Array, thresholds: Sequence[float] | None = None) -> Array:
    """The class whose probability is the greatest multiple of its threshold, or else the likeliest."""
    # In parts: `argmax` copies a baseline's logits, which are a view of one row.
    parts = np.array_split(logits, 1 + logits.size // 2**20)
    return np.concatenate([(part - np.log(thresholds) if thresholds else part).argmax(1) for part in parts])


def tuned_thresholds(
    logits: Array, labels: Array, metric: str, train_counts: Array, positive: int | None
) -> list[float] | None:
    """Those with the best `metric`, or the best F1 if thresholds do not affect it. They add up to 1.

    None if these samples cannot tell: their outputs are not finite, or they are all of one class.
    """
    if not np.isfinite(logits).all() or labels.min() == labels.max():
        return None
    goal = metric if metric in ("accuracy", "balanced_accuracy") else "f1"
    if positive is not None:
        margins = logits[:, positive].astype(np.float64) - logits[:, 1 - positive]
        odds = math.exp(np.clip(_best_cut(margins, labels == positive, goal), -WIDEST_MARGIN, WIDEST_MARGIN))
        return [(odds if each == positive else 1) / (1 + odds) for each in range(2)]

    def score(thresholds: list[float]) -> float:
        unused = np.zeros(len(labels))
        choices = ClassChoices(labels, predicted_classes(logits, thresholds), unused, unused, len(thresholds))
        return choices.counted_scores()[goal]

    # A free threshold for each class would fit the luck of its few samples. One exponent sets them all
    # instead, as in logit adjustment (Menon et al., 2021).
    powers = (train_counts.clip(min=1).astype(np.float64) ** exponent for exponent in SHARE_EXPONENTS)
    candidates: list[list[float]] = [(each / each.sum()).tolist() for each in powers]
    return max(candidates, key=score)


def _best_cut(margins: Array, is_positive: Array, goal: str) -> float:
    """It lies halfway between two samples, or beyond them all. Those above it are taken for positive."""
    order = np.argsort(-margins)
    edges = np.concatenate([[margins.max() + 2], margins[order], [margins.min() - 2]])
    passed = np.flatnonzero(edges[:-1] != edges[1:])
    found, positives = np.append(0, np.cumsum(is_positive[order]))[passed], is_positive.sum()
    gains = {
        "accuracy": found - (passed - found),
        "balanced_accuracy": found / positives - (passed - found) / (len(margins) - positives),
        "f1": found / (passed + positives),
    }
    best = passed[gains[goal].argmax()]
    return float(edges[best : best + 2].mean())


def f1_of_always(positive: int, labels: Array) -> dict[str, float]:
    """A threshold reaches this without any skill, so it is the baseline's F1 beside a model that has one."""
    share = float(np.mean(labels == positive))
    return {"f1": 2 * share / (1 + share)} if share else {}


class ClassChoices:
    """Each sample's predicted class beside its true one. Its size does not grow with the number of classes.

    F1 is that of the class `positive`. Without one, it is the plain mean over the classes.
    """

    def __init__(
        self,
        labels: Array,
        predicted: Array,
        losses: Array,
        confidences: Array,
        classes: int,
        positive: int | None = None,
    ) -> None:
        self.labels, self.predicted, self.losses = labels, predicted, losses
        self.confidences = confidences
        """The probability of each predicted class."""
        self._classes, self._positive = classes, positive
        self._samples = np.bincount(labels, minlength=classes)

    def scores(self) -> dict[str, float]:
        return self.counted_scores()

    def counted_scores(self) -> dict[str, float]:
        """Those that need no sorting of the samples, and so are quick."""
        hits = np.bincount(self.labels[self.predicted == self.labels], minlength=self._classes)
        present = self._samples > 0
        scores = {
            "loss": self.losses.mean(dtype=np.float64),
            "accuracy": hits.sum() / len(self.labels),
            "balanced_accuracy": np.mean(hits[present] / self._samples[present]),
        }
        true_or_predicted = self._samples + np.bincount(self.predicted, minlength=self._classes)
        if scored := [each for each in self._scored_classes() if true_or_predicted[each]]:
            scores["f1"] = np.mean(2 * hits[scored] / true_or_predicted[scored])
        return {name: float(value) for name, value in scores.items()}

    def confusion(self, names: list[str]) -> ConfusionMatrix:
        pairs, counts = np.unique(self.labels * self._classes + self.predicted, return_counts=True)
        cells = np.column_stack([*np.divmod(pairs, self._classes), counts])
        return ConfusionMatrix(classes=names, cells=cells.tolist())

    def curves(self, names: list[str], most: int) -> list[ClassCurves]:
        """None, since a curve takes every sample's probability of its class."""
        return []

    def _scored_classes(self) -> range | list[int]:
        return range(self._classes) if self._positive is None else [self._positive]


class ClassPredictions(ClassChoices):
    """Logits beside the true classes. They also give the AUC and the average precision, averaged as F1 is."""

    def __init__(
        self, logits: Array, labels: Array, positive: int | None, thresholds: Sequence[float] | None = None
    ) -> None:
        self._logits, predicted = logits, predicted_classes(logits, thresholds)
        with np.errstate(invalid="ignore"):
            self._log_totals = np.logaddexp.reduce(logits, axis=1, dtype=np.float64)
        losses, confidences = -self.log_probabilities(labels), np.exp(self.log_probabilities(predicted))
        super().__init__(labels, predicted, losses, confidences, logits.shape[1], positive)

    def log_probabilities(self, classes: Array | int) -> Array:
        """Of one class for all samples, or of one for each."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self._logits[np.arange(len(self._logits)), classes] - self._log_totals)

    def scores(self) -> dict[str, float]:
        scores = super().scores()
        if areas := [self._curve(each).areas() for each in self._ranked_classes()]:
            scores["auc"], scores["average_precision"] = np.mean(areas, axis=0).tolist()
        return scores

    def curves(self, names: list[str], most: int) -> list[ClassCurves]:
        """Of the positive class, or of the `most` classes with the lowest average precision."""
        hardest = sorted(self._ranked_classes(), key=lambda each: self._curve(each).areas()[1])[:most]
        return [self._curve(each).curves(names[each]) for each in sorted(hardest)]

    def _ranked_classes(self) -> list[int]:
        return [each for each in self._scored_classes() if 0 < self._samples[each] < len(self.labels)]

    def _curve(self, label: int) -> "_Curve":
        confidence = self.log_probabilities(label)
        order = np.argsort(-confidence)
        # Samples with equal confidence pass a threshold together.
        passed = np.append(np.flatnonzero(confidence[order][1:] != confidence[order][:-1]) + 1, len(order))
        found = np.cumsum(self.labels[order] == label)[passed - 1].astype(np.float64)
        if np.isnan(confidence).any():
            found[:] = math.nan
        false_alarms = passed - found
        return _Curve(
            recall=np.append(0, found / found[-1]),
            false_positive_rate=np.append(0, false_alarms / false_alarms[-1]),
            precision=np.append(found[0] / passed[0], found / passed),
        )


@dataclass(frozen=True)
class _Curve:
    """One class against the rest, as the threshold falls from above every sample to below them all."""

    recall: Array
    false_positive_rate: Array
    precision: Array

    def areas(self) -> tuple[float, float]:
        """The AUC and the average precision."""
        auc = np.trapezoid(self.recall, self.false_positive_rate)
        return float(auc), float(np.diff(self.recall) @ self.precision[1:])

    def curves(self, name: str) -> ClassCurves:
        # Evenly along the ROC curve: a rare class is decided within the first few thresholds.
        distance = np.nan_to_num(self.recall + self.false_positive_rate)
        kept = np.unique(np.searchsorted(distance, np.linspace(0, distance[-1], CURVE_POINTS)))
        auc, average_precision = self.areas()
        return ClassCurves(
            name=name,
            auc=auc,
            average_precision=average_precision,
            recall=self.recall[kept].tolist(),
            false_positive_rate=self.false_positive_rate[kept].tolist(),
            precision=self.precision[kept].tolist(),
        )


def class_totals(matrix: ConfusionMatrix) -> tuple[Array, Array, Array]:
    """For each class: the samples predicted rightly, those that are of it, and those taken for it."""
    true, predicted, counts = np.array(matrix.cells, np.int64).reshape(-1, 3).T

    def total(classes: Array, weights: Array) -> Array:
        return np.bincount(classes, weights, len(matrix.classes)).astype(np.int64)

    return total(true, counts * (true == predicted)), total(true, counts), total(predicted, counts)


def class_scores(matrix: ConfusionMatrix) -> list[ClassScores]:
    totals = (each.tolist() for each in class_totals(matrix))
    return [
        ClassScores(
            name=name,
            samples=true,
            precision=hits / predicted if predicted else None,
            recall=hits / true if true else None,
            f1=2 * hits / (true + predicted) if true + predicted else None,
        )
        for name, hits, true, predicted in zip(matrix.classes, *totals, strict=True)
    ]
