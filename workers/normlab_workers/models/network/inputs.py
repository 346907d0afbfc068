"""The modules that let a network take a batch, and predict a quantity, in the data's own units."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.datasets.format import Manifest, Target
from normlab.spec.architecture import Architecture

# Of ImageNet's pixels, from 0 to 1.
PHOTO_MEAN, PHOTO_STD = 0.449, 0.226


class ImageInput(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(manifest.scaling.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(manifest.scaling.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class PretrainedInput(nn.Module):
    """Resizes images, and scales them as the model's own training did. Grey ones become RGB by broadcasting.

    Its buffers stay out of the state dict, so that timm can load a checkpoint as it is.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, manifest: Manifest, architecture: Architecture, size: int) -> None:
        super().__init__()
        self._size = None if manifest.shape[1:] == (size, size) else (size, size)
        self._shrinks = max(manifest.shape[1:]) > size
        black, contrast = _pixel_range(manifest)
        mean, std = (
            black + contrast * torch.tensor(architecture.mean),
            contrast * torch.tensor(architecture.std),
        )
        self.register_buffer("mean", mean.view(-1, 1, 1), persistent=False)
        self.register_buffer("std", std.view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self._size is not None:
            images = functional.interpolate(
                images.float(), self._size, mode="bilinear", antialias=self._shrinks
            )
        return (images - self.mean) / self.std


def _pixel_range(manifest: Manifest) -> tuple[Tensor, Tensor]:
    """Black, and how far white lies above it. Only bytes say so; other values get a photograph's spread."""
    assert manifest.image is not None
    if manifest.image.mode in ("L", "RGB"):
        return torch.tensor(0.0), torch.tensor(255.0)
    contrast = torch.tensor(manifest.scaling.std) / PHOTO_STD
    return torch.tensor(manifest.scaling.mean) - contrast * PHOTO_MEAN, contrast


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
