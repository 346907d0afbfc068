"""Made-up microscope images: round cells to be found, among square debris that is just as bright."""

import torch
from torch.utils.data import TensorDataset

SIDE, SHAPES = 32, 3


def make_cells(count, seed):
    """Images and masks of (count, 1, SIDE, SIDE). Each image has its own exposure, as real slides do."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, shapes=1):
        return low + (high - low) * torch.rand(count, shapes, 1, 1, generator=generator)

    def scattered(distance):
        down = (torch.arange(SIDE)[:, None] - uniform(2, SIDE - 2, SHAPES)).abs()
        across = (torch.arange(SIDE) - uniform(2, SIDE - 2, SHAPES)).abs()
        return (distance(down, across) < uniform(2.5, 5, SHAPES)).any(1, keepdim=True)

    cells, debris = scattered(torch.hypot), scattered(torch.maximum)
    images = (cells | debris) + 0.15 * torch.randn(count, 1, SIDE, SIDE, generator=generator)
    return TensorDataset(images * uniform(-1, 1).exp() + uniform(-1, 1), cells.float())
