"""The modules that let a network take a batch, and predict a quantity, in the data's own units."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.datasets.format import Manifest, Target
from normlab.spec import NetworkPlan

# Of ImageNet's pixels, from 0 to 1.
PHOTO_MEAN, PHOTO_STD = 0.449, 0.226


@dataclass(frozen=True)
class Resizing:
    """From the stored images to the square that a network takes."""

    size: tuple[int, int]
    """The images' height and width within that square, or beyond it if they are cropped."""
    side: int

    @classmethod
    def to_square(cls, manifest: Manifest, side: int) -> "Resizing":
        assert manifest.image is not None
        (height, width), fit = manifest.image.size, manifest.image.square_fit
        if fit == "stretch":
            return cls((side, side), side)
        scale = side / (max if fit == "pad" else min)(height, width)
        return cls((max(round(height * scale), 1), max(round(width * scale), 1)), side)

    def resize(self, images: Tensor) -> Tensor:
        """Leaves alone those that training has resized already."""
        if images.shape[2:] == self.size:
            return images
        shrinks = images.shape[2] > self.size[0] or images.shape[3] > self.size[1]
        return functional.interpolate(images.float(), self.size, mode="bilinear", antialias=shrinks)

    def square(self, scaled: Tensor) -> Tensor:
        """Pads with 0, which is the mean colour. A negative padding crops."""
        rows, columns = (self.side - length for length in self.size)
        if not rows and not columns:
            return scaled
        return functional.pad(scaled, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def resizing_for(plan: NetworkPlan, manifest: Manifest) -> Resizing | None:
    """Of a network that is not pretrained. None if it takes the samples as they are stored."""
    taken = plan.layers[0].input_shape
    if plan.architecture or manifest.image is None or taken == manifest.shape:
        return None
    return Resizing.to_square(manifest, taken[-1])


class ImageInput(nn.Module):
    """Resizes and scales images. For a pretrained model, grey ones become RGB by broadcasting."""

    mean: Tensor
    std: Tensor

    def __init__(self, plan: NetworkPlan, manifest: Manifest) -> None:
        super().__init__()
        self._resizing = resizing_for(plan, manifest)
        mean, std = torch.tensor(manifest.scaling.mean), torch.tensor(manifest.scaling.std)
        if pretrained := plan.architecture:  # It takes them as its own training scaled them.
            assert plan.image_size is not None
            self._resizing = Resizing.to_square(manifest, plan.image_size)
            black, contrast = _pixel_range(manifest)
            mean, std = (
                black + contrast * torch.tensor(pretrained.mean),
                contrast * torch.tensor(pretrained.std),
            )
        # A pretrained model's stay out of the state dict, so that timm can load a checkpoint as it is.
        self.register_buffer("mean", mean.view(-1, 1, 1), persistent=not pretrained)
        self.register_buffer("std", std.view(-1, 1, 1), persistent=not pretrained)

    def forward(self, images: Tensor) -> Tensor:
        if self._resizing is None:
            return (images - self.mean) / self.std
        return self._resizing.square((self._resizing.resize(images) - self.mean) / self.std)


def _pixel_range(manifest: Manifest) -> tuple[Tensor, Tensor]:
    """Black, and how far white lies above it. Only bytes say so; other values get a photograph's spread."""
    assert manifest.image is not None
    if manifest.image.mode in ("L", "RGB"):
        return torch.tensor(0.0), torch.tensor(255.0)
    contrast = torch.tensor(manifest.scaling.std) / PHOTO_STD
    return torch.tensor(manifest.scaling.mean) - contrast * PHOTO_MEAN, contrast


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
