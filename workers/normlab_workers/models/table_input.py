"""From a table's rows to a network's features: input norms, one-hot categories, and dates' cycles."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from normlab.datasets.format import Column, Manifest, PreparedDataset, Split, rounded_outward
from normlab.spec.input_norms import InputNorm

# What a feature makes of its cell, where it does not mark a category.
NUMBER, MISSING = math.nan, -1.0
QUANTILE_STEPS = 32
MOST_FITTED_VALUES = 2**23
SOFT_BOUND = 3.0
_PERIODS = {"hour": 1.0, "weekday": 7.0, "season": 365.2425}


def with_quantiles(dataset: PreparedDataset, norm: InputNorm) -> PreparedDataset:
    """Of the train split, in the manifest, if this norm needs them."""
    manifest = dataset.manifest
    if norm not in ("robust", "quantile"):
        return dataset
    cells = dataset.train.take(some_rows(dataset.train, MOST_FITTED_VALUES // len(manifest.columns)))
    quantiles = [_quantiles(values[~np.isnan(values)]) for values in cells.T.astype(np.float64)]
    scaling = manifest.scaling.model_copy(update={"quantiles": quantiles})
    return replace(dataset, manifest=manifest.model_copy(update={"scaling": scaling}))


def some_rows(split: Split, most: int) -> NDArray[np.integer]:
    """All of a small split's, and always the same sample of a large one's."""
    return np.sort(np.random.RandomState(0).permutation(len(split))[:most])


def _quantiles(values: NDArray[np.float64]) -> list[float]:
    if not len(values):
        return [0.0] * (QUANTILE_STEPS + 1)
    low, *inner, high = np.quantile(values, np.linspace(0, 1, QUANTILE_STEPS + 1)).tolist()
    low, high = rounded_outward(low, high)  # Checkpoints get shared, and an extreme value is one row's.
    return [low, *inner, high]


class SoftClip(nn.Module):
    """Leaves small values nearly as they are, and keeps all within ±3 (Holzmüller et al., 2024)."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.clamp(-1e4, 1e4)  # or the square could overflow
        return x * (1 + (x / SOFT_BOUND).square()).rsqrt()


class ToNormal(nn.Module):
    """Moves each column's quantiles onto a normal distribution's, with straight lines between them."""

    starts: Tensor
    widths: Tensor
    rises: Tensor
    lowest: Tensor

    def __init__(self, quantiles: Tensor) -> None:
        super().__init__()
        levels = torch.linspace(0, 1, quantiles.shape[1], dtype=quantiles.dtype)
        ties = (quantiles[:, :, None] == quantiles[:, None, :]).to(
            levels.dtype
        )  # They share their mean level.
        heights = torch.special.ndtri((ties @ levels / ties.sum(2)).clamp(0.005, 0.995)).float()
        self.register_buffer("starts", quantiles[:, :-1].float().contiguous())
        self.register_buffer("widths", quantiles.diff().float().clamp(min=1e-30))
        self.register_buffer("rises", heights.diff())
        self.register_buffer("lowest", heights[:, 0].clone())

    def forward(self, x: Tensor) -> Tensor:
        shares = ((x[:, :, None] - self.starts) / self.widths).clamp(0, 1)
        return self.lowest + (shares * self.rises).sum(2)


class Calendar(nn.Module):
    """For each cycle of a date: its weekday from 0 for Monday, or the sine and cosine of how far it is."""

    column: Tensor
    period: Tensor
    offset: Tensor

    def __init__(self, parts: list[tuple[int, float, float]]) -> None:
        super().__init__()
        for name, values in zip(("column", "period", "offset"), zip(*parts, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, rows: Tensor) -> Tensor:
        days = (rows.index_select(1, self.column).remainder(self.period) + self.offset).remainder(self.period)
        return torch.where(
            self.period == _PERIODS["weekday"], days.floor(), (math.tau / self.period * days).sin()
        )


class TableInput(nn.Module):
    """Normalizes numbers and one-hot encodes categories. A missing number becomes a typical one."""

    mean: Tensor
    std: Tensor
    """With `robust` and `quantile`: the median, and the interquartile range."""
    column: Tensor
    """For each feature, the column that it comes from. The calendar's follow the table's."""
    category: Tensor
    """For each feature, the category that it marks, or else NUMBER or MISSING."""

    def __init__(self, manifest: Manifest, norm: InputNorm = "standard") -> None:
        super().__init__()
        features, parts = _features(manifest.columns)
        mean, std = torch.tensor(manifest.scaling.mean), torch.tensor(manifest.scaling.std)
        self.squash: nn.Module | None = None
        if norm in ("robust", "quantile"):
            quantiles = torch.tensor(manifest.scaling.quantiles, dtype=torch.float64)
            low, lower, median, upper, high = quantiles[:, :: QUANTILE_STEPS // 4].T
            spread = torch.where(upper > lower, upper - lower, torch.where(high > low, (high - low) / 2, 1))
            mean, std = median.float(), spread.float()
            self.squash = SoftClip() if norm == "robust" else ToNormal(((quantiles.T - median) / spread).T)
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.register_buffer("column", torch.tensor([index for index, _ in features]))
        self.register_buffer("category", torch.tensor([category for _, category in features]))
        self.calendar = Calendar(parts) if parts else None
        self._scales, self._is_plain = norm != "none", all(math.isnan(category) for _, category in features)

    def forward(self, rows: Tensor) -> Tensor:
        if self._scales:
            numbers = ((rows - self.mean) / self.std).masked_fill(rows.isnan(), 0)
        else:
            numbers = torch.where(rows.isnan(), self.mean, rows)
        if self.squash is not None:
            numbers = self.squash(numbers)
        if self.calendar is not None:
            parts = self.calendar(rows)
            rows, numbers = (
                torch.cat([rows, parts], 1),
                torch.cat([numbers, parts.masked_fill(parts.isnan(), 0)], 1),
            )
        elif self._is_plain:
            return numbers
        cells = rows.index_select(1, self.column)
        # Of floats, since ONNX Runtime has no Where for booleans.
        flags, matches = cells.isnan().to(numbers.dtype), (cells == self.category).to(numbers.dtype)
        one_hot = torch.where(self.category == MISSING, flags, matches)
        return torch.where(self.category.isnan(), numbers.index_select(1, self.column), one_hot)


def _features(columns: list[Column]) -> tuple[list[tuple[int, float]], list[tuple[int, float, float]]]:
    """Each feature's column and category, and the column, period and offset of each part of the calendar."""
    features: list[tuple[int, float]] = []
    parts: list[tuple[int, float, float]] = []
    for index, column in enumerate(columns):
        if column.categories is not None:
            features += [(index, float(category)) for category in range(column.width)]
            continue
        features += [(index, NUMBER), *[(index, MISSING)] * column.flags_missing]
        for cycle in column.cycles:
            assert column.origin is not None, "only dates have cycles"
            own, period = len(columns) + len(parts), _PERIODS[cycle]
            if cycle == "weekday":
                features += [(own, float(day)) for day in range(7)]
                parts.append((index, period, column.origin.weekday()))
            else:  # The origin is a New Year's midnight. A quarter of a period later, a sine is a cosine.
                features += [(own, NUMBER), (own + 1, NUMBER)]
                parts += [(index, period, 0.0), (index, period, period / 4)]
    return features, parts
