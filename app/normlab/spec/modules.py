"""The modules that torch.nn has no class for. The only file here that imports torch: reach it by `lazy`."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ResidualBlock(nn.Module):
    def __init__(self, body: nn.Sequential, shortcut: nn.Sequential) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut
        self.norm_adds = False
        """Whether the body ends in a norm that takes the shortcut into its own kernel."""

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        if not self.norm_adds:
            return torch.add(self.body(x), shortcut)
        *layers, norm = self.body
        for layer in layers:
            x = layer(x)
        y: Tensor = norm(x, shortcut)
        return y


class GlobalAvgPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Unlike a plain mean, its gradient keeps the channels-last layout.
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)
