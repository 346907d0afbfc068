"""The modules that let a network take a batch, and predict a quantity, in the data's own units."""

import math

import torch
from torch import Tensor, nn

from normlab.datasets.format import Manifest, Target


class ImageInput(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(manifest.scaling.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(manifest.scaling.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class TableInput(nn.Module):
    """Scales numbers and one-hot encodes categories. What is missing or unseen becomes 0: the mean."""

    mean: Tensor
    std: Tensor
    column: Tensor
    """For each feature, the column that it comes from."""
    category: Tensor
    """For each feature, the category that it marks; NaN for a number."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        features = [
            (index, math.nan if column.categories is None else float(category))
            for index, column in enumerate(manifest.columns)
            for category in range(column.width)
        ]
        self.register_buffer("mean", torch.tensor(manifest.scaling.mean))
        self.register_buffer("std", torch.tensor(manifest.scaling.std))
        self.register_buffer("column", torch.tensor([index for index, _ in features]))
        self.register_buffer("category", torch.tensor([category for _, category in features]))
        self._has_categories = any(column.categories is not None for column in manifest.columns)

    def forward(self, rows: Tensor) -> Tensor:
        scaled = ((rows - self.mean) / self.std).masked_fill(rows.isnan(), 0)
        if not self._has_categories:
            return scaled
        one_hot = (rows.index_select(1, self.column) == self.category).to(scaled.dtype)
        return torch.where(self.category.isnan(), scaled.index_select(1, self.column), one_hot)


class TargetOutput(nn.Module):
    """The layers before it predict the target in standard deviations from its mean."""

    mean: Tensor
    std: Tensor

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([target.mean]))
        self.register_buffer("std", torch.tensor([target.std]))

    def forward(self, scaled: Tensor) -> Tensor:
        return scaled * self.std + self.mean
