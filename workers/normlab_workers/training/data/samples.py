"""One split of a dataset, as tensors on a device."""

import numpy as np
import torch
from torch import Tensor

from normlab.datasets.format import Split

# Of a GPU's free memory. The rest is for the network and its activations.
RESIDENT_SHARE = 0.25
UPLOAD_BYTES = 64 * 2**20


class DeviceSplit:
    """Gathers each batch from the memory map, or from a copy on the GPU where the split fits there."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self._split = split
        self.device = device
        self.shape: tuple[int, ...] = split.x.shape
        self.targets = torch.from_numpy(split.y)
        """All of them, on the CPU."""
        self._resident = _upload(split, device) if _fits(split, device) else None

    def __len__(self) -> int:
        return len(self._split)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs in the data's own units and type, and targets."""
        if self._resident is not None:
            rows = rows.to(self.device, non_blocking=True)
            inputs, targets = self._resident
            return inputs[rows], targets[rows]
        indices = rows.numpy()
        return (
            torch.from_numpy(self._split.take(indices)).to(self.device, non_blocking=True),
            torch.from_numpy(self._split.y[indices]).to(self.device, non_blocking=True),
        )


def _fits(split: Split, device: torch.device) -> bool:
    return device.type == "cuda" and split.x.nbytes <= RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


def _upload(split: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """Piece by piece, so that the host never holds the whole split."""
    inputs = torch.empty(split.x.shape, dtype=getattr(torch, split.x.dtype.name), device=device)
    for rows in np.array_split(np.arange(len(split)), min(split.x.nbytes // UPLOAD_BYTES + 1, len(split))):
        inputs[rows[0] : rows[-1] + 1] = torch.from_numpy(split.take(rows))
    return inputs, torch.tensor(split.y, device=device)
