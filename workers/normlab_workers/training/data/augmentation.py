"""Random crops and flips, for a whole batch at once on its device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normlab.spec import Training


@dataclass(frozen=True)
class Augmentation:
    """The draws for one epoch, one for each place in its order. They do not depend on batches or ranks."""

    padding: int
    corners: Tensor | None
    flips: Tensor | None

    @classmethod
    def draw(
        cls, training: Training, samples: int, random: np.random.Generator, device: torch.device
    ) -> "Augmentation":
        crop, flip = training.random_crop, training.random_horizontal_flip
        padding = crop.padding if crop else 0
        corners = (
            torch.tensor(random.integers(2 * padding + 1, size=(2, samples)), device=device) if crop else None
        )
        flips = torch.tensor(random.random((samples, 1, 1, 1)) < flip.p, device=device) if flip else None
        return cls(padding, corners, flips)

    def apply(self, images: Tensor, places: slice) -> Tensor:
        if self.corners is not None:
            images = _crop(images, self.padding, *self.corners[:, places])
        if self.flips is not None:
            images = torch.where(self.flips[places], images.flip(3), images)
        return images


def _crop(images: Tensor, padding: int, tops: Tensor, lefts: Tensor) -> Tensor:
    """Pads with 0 in the data's own units, as torchvision does."""
    samples, _, height, width = images.shape
    every_crop = functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return every_crop[torch.arange(samples, device=images.device), :, tops, lefts]
