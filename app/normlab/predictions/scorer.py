"""Scores the new rows that came with labels."""

import math
from typing import IO

import numpy as np

from normlab.datasets.format import Manifest
from normlab.scores.formulas import Array, ClassPredictions, f1_of_always, regression_scores
from normlab.scores.metrics import MOST_RANKED_CLASSES, positive_class

Scores = dict[str, float]


class Scorer:
    """An AUC needs every row's outputs at once. They wait in the file `spool`, since classes may be many."""

    def __init__(self, manifest: Manifest, spool: IO[bytes], thresholds: list[float] | None) -> None:
        self.rows = 0
        self.thresholds = thresholds
        self._target, self._class_counts = manifest.target, manifest.facts().class_counts
        self._spool = spool
        self._labels: list[Array] = []

    def add(self, outputs: Array, labels: Array) -> None:
        self._spool.write(outputs.astype(np.float32).tobytes())
        self._labels.append(labels)
        self.rows += len(labels)

    def scores(self) -> tuple[Scores, Scores]:
        """The model's, and those of a model that ignores its input."""
        if not self.rows:
            return {}, {}
        self._spool.flush()
        outputs = np.memmap(self._spool, np.float32, "r").reshape(self.rows, -1)
        labels = np.concatenate(self._labels)
        trivial = [self._target.mean] if self._target else [math.log(max(n, 0.5)) for n in self._class_counts]
        baseline = self._score(np.broadcast_to(trivial, outputs.shape), labels, None)
        if self.thresholds and (positive := positive_class(self._class_counts)) is not None:
            baseline |= f1_of_always(positive, labels)
        return self._score(outputs, labels, self.thresholds), baseline

    def _score(self, outputs: Array, labels: Array, thresholds: list[float] | None) -> Scores:
        if self._target:
            return regression_scores(outputs[:, 0], labels, self._target.std)
        seen = ClassPredictions(outputs, labels, positive_class(self._class_counts), thresholds)
        return seen.scores() if outputs.shape[1] <= MOST_RANKED_CLASSES else seen.counted_scores()
