"""Scores from a model's outputs and the true targets. They agree with scikit-learn's.

A score that the targets leave undefined, such as the AUC of a single class, is left out.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.records import ClassCurves, ClassScores

Array = NDArray[Any]

CURVE_POINTS = 200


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


class ClassPredictions:
    """Logits beside the true classes.

    F1, AUC and average precision are those of the class `positive`. Without one, they are the plain mean over
    the classes, each against the rest.
    """

    def __init__(self, logits: Array, labels: Array, positive: int | None) -> None:
        self.labels, self.predicted = labels, logits.argmax(1)
        self._logits, self._positive = logits, positive
        with np.errstate(invalid="ignore"):
            self._log_totals = np.logaddexp.reduce(logits, axis=1, dtype=np.float64)
        self._classes = logits.shape[1]
        self._samples = np.bincount(labels, minlength=self._classes)

    def log_probabilities(self, classes: Array | int) -> Array:
        """Of one class for all samples, or of one for each."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self._logits[np.arange(len(self.labels)), classes] - self._log_totals)

    def scores(self) -> dict[str, float]:
        hits = np.bincount(self.labels[self.predicted == self.labels], minlength=self._classes)
        present = self._samples > 0
        scores = {
            "loss": -self.log_probabilities(self.labels).mean(),
            "accuracy": hits.sum() / len(self.labels),
            "balanced_accuracy": np.mean(hits[present] / self._samples[present]),
        }
        true_or_predicted = self._samples + np.bincount(self.predicted, minlength=self._classes)
        if scored := [each for each in self._scored_classes() if true_or_predicted[each]]:
            scores["f1"] = np.mean(2 * hits[scored] / true_or_predicted[scored])
        if areas := [self._thresholds(each).areas() for each in self._ranked_classes()]:
            scores["auc"], scores["average_precision"] = np.mean(areas, axis=0)
        return {name: float(value) for name, value in scores.items()}

    def confusion(self) -> list[list[int]]:
        pairs = np.bincount(self.labels * self._classes + self.predicted, minlength=self._classes**2)
        counts: list[list[int]] = pairs.reshape(self._classes, self._classes).tolist()
        return counts

    def curves(self, names: list[str], most: int) -> list[ClassCurves]:
        """Of the positive class, or of the `most` classes with the lowest average precision."""
        hardest = sorted(self._ranked_classes(), key=lambda each: self._thresholds(each).areas()[1])[:most]
        return [self._thresholds(each).curves(names[each]) for each in sorted(hardest)]

    def _scored_classes(self) -> range | list[int]:
        return range(self._classes) if self._positive is None else [self._positive]

    def _ranked_classes(self) -> list[int]:
        return [each for each in self._scored_classes() if 0 < self._samples[each] < len(self.labels)]

    def _thresholds(self, label: int) -> "_Thresholds":
        confidence = self.log_probabilities(label)
        order = np.argsort(-confidence)
        # Samples with equal confidence pass a threshold together.
        passed = np.append(np.flatnonzero(confidence[order][1:] != confidence[order][:-1]) + 1, len(order))
        found = np.cumsum(self.labels[order] == label)[passed - 1].astype(np.float64)
        if np.isnan(confidence).any():
            found[:] = math.nan
        false_alarms = passed - found
        return _Thresholds(
            recall=np.append(0, found / found[-1]),
            false_positive_rate=np.append(0, false_alarms / false_alarms[-1]),
            precision=np.append(found[0] / passed[0], found / passed),
        )


@dataclass(frozen=True)
class _Thresholds:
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


def class_scores(names: list[str], confusion: list[list[int]]) -> list[ClassScores]:
    counts = np.array(confusion)
    return [
        ClassScores(
            name=name,
            samples=true,
            precision=hits / predicted if predicted else None,
            recall=hits / true if true else None,
            f1=2 * hits / (true + predicted) if true + predicted else None,
        )
        for name, hits, true, predicted in zip(
            names, counts.diagonal().tolist(), counts.sum(1).tolist(), counts.sum(0).tolist(), strict=True
        )
    ]
