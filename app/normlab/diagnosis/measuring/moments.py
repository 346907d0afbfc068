"""The mean and variance of a layer's input, pooled over many batches."""

import math

import torch
from torch import Tensor

_TINY = 1e-12


def sample_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's mean and variance over its positions: two tensors of shape (N, C)."""
    x = x.float()
    if x.dim() == 2:
        return x, torch.zeros_like(x)
    positions = tuple(range(2, x.dim()))
    # Two vectorized passes are several times faster than torch.var_mean on the CPU.
    means = x.mean(positions, keepdim=True)
    return means.flatten(1), (x - means).square_().mean(positions)


def _wide(x: Tensor) -> Tensor:
    return x if x.is_mps else x.double()  # Apple's GPUs have no float64.


class Columns:
    """The mean and variance of each column, over rows that arrive in blocks (Chan et al.'s merge)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = torch.zeros(())
        self._squares = torch.zeros(())

    def add(self, rows: Tensor) -> None:
        mean = rows.mean(0)
        squares = _wide((rows - mean).square_().sum(0))
        delta = _wide(mean) - self.mean
        share = len(rows) / (self.count + len(rows))
        self._squares = self._squares + squares + delta.square() * (self.count * share)
        self.mean = self.mean + delta * share
        self.count += len(rows)

    @property
    def variance(self) -> Tensor:
        return self._squares / self.count


class ChannelMoments:
    """Each channel's moments over all values seen, and how much single samples differ in theirs.

    The moments are pooled. An average of the batches' variances would miss the variance between batches.
    """

    def __init__(self) -> None:
        self._means = Columns()
        self._energies = Columns()
        self._within = torch.zeros(())
        self.positions = 1

    @property
    def count(self) -> int:
        return self._means.count

    def add(self, x: Tensor) -> Tensor:
        """Takes in a batch, and gives back its samples' means."""
        means, variances = sample_moments(x)
        self.positions = math.prod(x.shape[2:])
        self._means.add(means)
        self._energies.add((means - self.mean.float()).square_().add_(variances))
        self._within = self._within + _wide(variances.sum(0))
        return means

    @property
    def mean(self) -> Tensor:
        return self._means.mean

    @property
    def variance(self) -> Tensor:
        """Unbiased, like a running variance."""
        values = self._means.count * self.positions
        return (self._means.variance + self._within / self._means.count) * (values / max(values - 1, 1))

    @property
    def variance_within_samples(self) -> Tensor:
        """What an instance norm keeps as its running variance."""
        return self._within / self.count * (self.positions / max(self.positions - 1, 1))

    @property
    def mean_spread(self) -> float:
        return float((self._means.variance / (self.variance + _TINY)).sqrt().mean())

    @property
    def variance_spread(self) -> float:
        return float((self._energies.variance.sqrt() / (self.variance + _TINY)).mean())
