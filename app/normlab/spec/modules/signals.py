"""Windows along a signal. Each leaves ceil(L / stride) positions, so a signal of any length fits."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.spec.modules.masks import TakesMask


class SignalConv(nn.Conv1d):
    def __init__(self, taken: int, channels: int, kernel: int, stride: int, bias: bool) -> None:
        super().__init__(taken, channels, kernel, stride, (kernel - 1) // 2, bias=bias)
        self.shrinks_by = stride

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input if self.kernel_size[0] % 2 else functional.pad(input, (0, 1)))


class _Pool(TakesMask):
    def __init__(self, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.shrinks_by = kernel, stride

    def _windows(self, x: Tensor, mask: Tensor | None, filling: float) -> Tensor:
        """N×C×windows×kernel, with `filling` past each signal's end."""
        x = x if mask is None else x.where(mask[:, None], filling)
        starts = torch.arange(0, x.shape[2], self.shrinks_by, device=x.device)
        places = starts[:, None] + torch.arange(self.kernel, device=x.device)
        return functional.pad(x, (0, self.kernel - 1), value=filling)[:, :, places]


class SignalMaxPool(_Pool):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        largest = self._windows(x, mask, -math.inf).amax(3)
        return largest if mask is None else largest.where(mask[:, None, :: self.shrinks_by], 0)


class SignalAvgPool(_Pool):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        counts = self._windows(torch.ones_like(x[:, :1]), mask, 0).sum(3)
        return self._windows(x, mask, 0).sum(3) / counts.clamp(min=1)
