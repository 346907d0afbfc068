"""The residual block and global pooling, for images and signals alike."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.spec.modules.masks import TakesMask, call_masked, run_masked


class ResidualBlock(TakesMask):
    def __init__(self, body: nn.Sequential, shortcut: nn.Sequential) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut
        self.shrinks_by = math.prod(getattr(layer, "shrinks_by", 1) for layer in body)
        self.norm_adds = False
        """Whether the body ends in a norm that takes the shortcut into its own kernel."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        shortcut, _ = run_masked(self.shortcut, x, mask)
        if not self.norm_adds:
            return torch.add(run_masked(self.body, x, mask)[0], shortcut)
        *layers, norm = self.body
        return call_masked(norm, *run_masked(layers, x, mask), shortcut)


class GlobalAvgPool(TakesMask):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            return x.where(mask[:, None], 0).sum(2) / mask.sum(1, keepdim=True)
        # Unlike a plain mean, its gradient keeps the channels-last layout.
        return x.mean(2) if x.dim() == 3 else functional.adaptive_avg_pool2d(x, 1).flatten(1)
