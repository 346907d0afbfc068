"""What an idle process does ahead of its first run. Each item is short, since a run may have to wait for it.

Only the default norm is compiled here. The others compile at first use, and are cached on disk.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from normlab_kernels import BatchNorm1d, BatchNorm2d
from normlab_workers.models.export import Exporter


def _export() -> None:
    model = nn.Sequential(nn.Conv2d(1, 2, 3), BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 2))
    Exporter(model, (1, 4, 4)).archive()


def _train_and_evaluate(build: Callable[[], nn.Module], *shape: int) -> None:
    model, inputs = build(), torch.randn(shape)
    if inputs.dim() == 4:
        model.to(memory_format=torch.channels_last)
    model(inputs).sum().backward()
    with torch.no_grad():
        model.eval()(inputs)


def _convolution(max_pool: bool) -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 32, 3), BatchNorm2d(32, activation="relu", max_pool=max_pool))


def _dense() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), BatchNorm1d(64, activation="relu"))


WARM_UPS: tuple[Callable[[], None], ...] = (
    partial(_train_and_evaluate, _dense, 64, 8),
    partial(_train_and_evaluate, partial(_convolution, max_pool=True), 64, 1, 18, 18),
    partial(_train_and_evaluate, partial(_convolution, max_pool=False), 64, 1, 18, 18),
    _export,
)
