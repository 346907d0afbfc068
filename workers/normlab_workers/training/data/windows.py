"""The samples of a text or a series, which are windows that are cut as they are needed."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import PreparedDataset, Split, Tokens, Windows, read_stretches
from normlab.spec.memory import MOST_SCORED_TARGETS

# A text is validated often and tested once. Runs with one context are scored on the same windows.
MOST_VALIDATED_CHARACTERS, MOST_TESTED_CHARACTERS = 2**15, 2**17
MOST_SCORED_WINDOWS = 2**15


@dataclass(frozen=True)
class TextWindows(Tokens):
    context: int
    stride: int
    """From one window's start to the next one's."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.x) - self.context - 1) // self.stride + 1, self.context

    def take(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        return self.stretches(rows * self.stride, self.context)

    def targets(self, rows: NDArray[np.integer]) -> NDArray[Any]:
        return self.stretches(rows * self.stride + 1, self.context)


def in_windows(dataset: PreparedDataset, context: int | None) -> PreparedDataset:
    """Training may start a window anywhere. Of a long held-out split, evenly spaced windows are scored."""
    if context is not None:

        def windows(split: Split, most: int) -> TextWindows:
            stride = max(context, math.ceil(len(split) / max(most // context, 1)))
            return TextWindows(split.x, split.y, context, stride)

        return replace(
            dataset,
            train=TextWindows(dataset.train.x, dataset.train.y, context, stride=1),
            val=windows(dataset.val, MOST_VALIDATED_CHARACTERS),
            test=windows(dataset.test, MOST_TESTED_CHARACTERS),
        )
    return replace(dataset, val=_thinned(dataset.val), test=_thinned(dataset.test))


def _thinned(split: Split) -> Split:
    if not isinstance(split, Windows):
        return split
    most = max(min(MOST_SCORED_TARGETS // split.horizon, MOST_SCORED_WINDOWS), 1)
    if len(split) <= most:
        return split
    # Not a fixed stride, which could meet every window at the same hour of the day.
    rows = (np.arange(most) + np.random.RandomState(0).random_sample(most)) * (len(split) / most)
    return replace(split, y=read_stretches(split.y, rows.astype(np.int64), 1)[:, 0])
