"""The union of all layers, and the residual block, which holds more of them."""

from typing import Annotated, Literal

from pydantic import Field

from normlab.spec.base import typed
from normlab.spec.layers import (
    GELU,
    AvgPool,
    BaseLayer,
    Conv,
    Dropout,
    Flatten,
    GlobalAvgPool,
    Linear,
    MaxPool,
    ReLU,
    Sigmoid,
    Tanh,
)
from normlab.spec.norms import AnyNorm, NormSlot


class Residual(BaseLayer):
    """layers(x) + x, with no activation of its own.

    Where the shapes differ, x goes through a 1×1 convolution (a linear layer for vectors) and a copy of the
    block's last norm. Keys in a checkpoint are under `body` and `shortcut`.
    """

    type: Literal["residual"] = "residual"
    layers: list["Layer"] = Field(min_length=1)
    """The block's body."""
    shortcut_bias: bool | None = None
    """Whether a projected shortcut has a bias. By default it has, unless its norm learns a shift."""


AnyLayer = (
    NormSlot
    | AnyNorm
    | Linear
    | Conv
    | ReLU
    | GELU
    | Sigmoid
    | Tanh
    | Dropout
    | MaxPool
    | AvgPool
    | GlobalAvgPool
    | Flatten
    | Residual
)
Layer = Annotated[AnyLayer, Field(discriminator="type"), typed()]

Residual.model_rebuild()
