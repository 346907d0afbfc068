"""Which samples the examination looks at, and how many it can afford."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_MOST_SAMPLES = 10_000
_FEWEST_SAMPLES = 128

# The examination's five passes cost about as much as training on 2.5 times the samples that each takes.
_SHARE_OF_TRAINING = 1 / 80

# A short run gets this much whatever its length, since it takes only a fraction of a second.
_FREE_SAMPLES = 2048
_FREE_MULTIPLY_ADDS = 2 * 10**9

_VALUES_IN_A_CHUNK = 2**20
_WINDOW_SIZES = (16, 64)
_FEWEST_WINDOWS = 16

# More would only take memory.
CHANNELS_FOR_A_MEDIAN = 256


class Samples(Protocol):
    """One split of the data."""

    def __len__(self) -> int: ...

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and labels of these rows, on the model's device."""


@dataclass(frozen=True)
class Selection:
    """Some rows of a split, in the order to visit them."""

    samples: Samples
    rows: Tensor
    chunk_size: int

    def chunks(self, multiple_of: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels. Where a chunk is filled up to the multiple, the extra inputs have no label."""
        size = max(self.chunk_size // multiple_of, 1) * multiple_of
        for rows in self.rows.split(size):
            filling = self.rows[torch.arange(-len(rows) % multiple_of) % len(self.rows)]
            inputs, labels = self.samples.take(torch.cat([rows, filling]))
            yield inputs, labels[: len(rows)]


def affordable_samples(samples_trained: int, multiply_adds: int) -> int:
    """It follows from the spec and not from a clock, so that a run's measurements are reproducible."""
    free = min(_FREE_SAMPLES, _FREE_MULTIPLY_ADDS // max(multiply_adds, 1))
    return min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, free, int(samples_trained * _SHARE_OF_TRAINING)))


def chunk_size(values_in_a_sample: int) -> int:
    """Large enough for sound statistics from the first chunk on, and small enough to stay in the cache."""
    return min(max(_VALUES_IN_A_CHUNK // values_in_a_sample, 32), 1024)


def shuffled(count: int) -> Tensor:
    """The same permutation every time, from a generator of its own."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def windows(order: Tensor, batch_size: int, limit: int) -> Tensor:
    """Runs of consecutive rows, spread evenly over the epoch: shape (windows, rows in each).

    A window is about a batch. Batches of two would hide a sorted file, and huge ones would be too few.
    """
    shortest, longest = _WINDOW_SIZES
    count = min(len(order), limit)
    size = max(min(max(batch_size, shortest), longest, count // _FEWEST_WINDOWS), 1)
    every_window = order[: len(order) // size * size].view(-1, size)
    chosen = count // size
    return every_window[torch.arange(chosen) * len(every_window) // chosen]


def dispersion(sample_means: Tensor) -> float:
    """The variance between the windows' means over what chance gives, for the median channel.

    `sample_means` has shape (windows, rows in each, channels). With nothing to compare, it is 1.
    """
    if min(sample_means.shape[:2]) < 2:
        return 1
    between = sample_means.mean(1).var(0)
    by_chance = sample_means.var(1).mean(0) / sample_means.shape[1]
    varies = between > 0
    ratios = between[varies] / by_chance[varies].clamp(min=1e-3 * between[varies])
    return float(ratios.median()) if len(ratios) else 1
