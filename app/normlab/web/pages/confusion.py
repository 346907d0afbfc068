"""A confusion matrix, cut to a size that can be read."""

from dataclasses import dataclass

import numpy as np

from normlab.records import ConfusionMatrix

MOST_CLASSES = 20


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]
    totals: list[int]
    """The test samples of each class shown, whatever was predicted for them."""
    all_classes: int


def most_confused(matrix: ConfusionMatrix) -> Confusion:
    """The classes that take part in the most mistakes, in their own order."""
    counts = np.array(matrix.counts)
    mistakes = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES])
    return Confusion(
        classes=[matrix.classes[index] for index in shown],
        counts=counts[np.ix_(shown, shown)].tolist(),
        totals=counts.sum(axis=1)[shown].tolist(),
        all_classes=len(matrix.classes),
    )
