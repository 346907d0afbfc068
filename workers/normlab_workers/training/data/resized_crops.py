"""The random resized crop, for a whole batch at once and on its device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from normlab.spec import Shape
from normlab.spec.training import RandomResizedCrop

_TRIES = 10


def draw_boxes(crop: RandomResizedCrop, shape: Shape, random: np.random.Generator) -> NDArray[np.float32]:
    """For each sample, its box's width and height and then its centre, where the image runs from −1 to 1.

    As in torchvision, it takes the first of ten tries that fits. If none does, the last is cut down.
    """
    samples, _, height, width = shape
    area = random.uniform(*crop.scale, (samples, _TRIES))
    lowest, highest = np.log(crop.ratio)
    ratio = np.exp(random.uniform(lowest, highest, (samples, _TRIES))) * height / width
    tries = np.sqrt(np.stack([area * ratio, area / ratio], -1))
    fits = (tries <= 1).all(-1)
    fits[:, -1] = True
    sides = tries[np.arange(samples), fits.argmax(1)].clip(max=1)
    centres = (1 - sides) * random.uniform(-1, 1, sides.shape)
    return np.stack([sides, centres], 1).astype(np.float32)


def crop_and_resize(images: Tensor, boxes: Tensor) -> Tensor:
    """Each image's box at the image's own size, in float32."""
    if not len(images):  # A rank's share of a short batch may be empty.
        return images.float()
    transforms = torch.cat([torch.diag_embed(boxes[:, 0]), boxes[:, 1, :, None]], 2)
    grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)
    return functional.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
