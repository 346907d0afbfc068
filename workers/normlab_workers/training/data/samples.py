"""One split of a dataset, as tensors on a device."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from normlab.datasets.format import Split
from normlab.spec.memory import MAX_RESIDENT_BYTES, VALUE_BYTES
from normlab_workers.models.inputs import Resizing

# Of a GPU's free memory. The rest is for the network and its activations.
RESIDENT_SHARE = 0.25
UPLOAD_BYTES = 64 * 2**20
RESIZED_AT_ONCE = 16


class DeviceSplit:
    """Gathers each batch from the memory map, or from a copy on the GPU where the split fits there.

    With `resizing`, images come as the network would resize them: once for all, if the result is small.
    """

    def __init__(self, split: Split, device: torch.device, resizing: Resizing | None = None) -> None:
        self._split = split
        self._resizing = resizing
        self.device = device
        self.shape: tuple[int, ...] = (*split.shape[:2], *resizing.size) if resizing else split.shape
        self.has_windows = type(split) is not Split
        self._resident: tuple[Tensor, Tensor] | None = None
        if resizing and VALUE_BYTES * math.prod(self.shape) <= 2 * MAX_RESIDENT_BYTES:
            resized = torch.empty(self.shape, device=device)
            for rows in torch.arange(len(split)).split(RESIZED_AT_ONCE):
                resized[rows] = self.take(rows)[0]
            self._resident, self._resizing = (resized, self.targets.to(device)), None
        elif not self.has_windows and _fits(split, device):
            self._resident = _upload(split, device)

    def __len__(self) -> int:
        return len(self._split)

    @cached_property
    def targets(self) -> Tensor:
        """All of them, on the CPU."""
        return torch.from_numpy(self._split.targets(np.arange(len(self))))

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs in the data's own units, and targets."""
        inputs, targets = self._gather(rows)
        return self._resizing.resize(inputs) if self._resizing else inputs, targets

    def _gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self._resident is not None:
            rows = rows.to(self.device, non_blocking=True)
            inputs, targets = self._resident
            return inputs[rows], targets[rows]
        indices = rows.numpy()
        return (
            torch.from_numpy(self._split.take(indices)).to(self.device, non_blocking=True),
            torch.from_numpy(self._split.targets(indices)).to(self.device, non_blocking=True),
        )


def _fits(split: Split, device: torch.device) -> bool:
    return device.type == "cuda" and split.x.nbytes <= RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


def _upload(split: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """Piece by piece, so that the host never holds the whole split."""
    inputs = torch.empty(split.x.shape, dtype=getattr(torch, split.x.dtype.name), device=device)
    for rows in np.array_split(np.arange(len(split)), min(split.x.nbytes // UPLOAD_BYTES + 1, len(split))):
        inputs[rows[0] : rows[-1] + 1] = torch.from_numpy(split.take(rows))
    return inputs, torch.tensor(split.y, device=device)
