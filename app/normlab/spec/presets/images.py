"""The convolutional networks for images."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, field_validator

from normlab.spec.base import Count
from normlab.spec.facts import DataFacts
from normlab.spec.layers import (
    BaseLayer,
    Conv,
    Flatten,
    GlobalAvgPool,
    Linear,
    MaxPool,
    NormSlot,
    ReLU,
    Residual,
)
from normlab.spec.norms import BaseNorm
from normlab.spec.presets.base import ACTIVATIONS, PRESETS, DenseHead, StockPreset


@PRESETS.register
class ConvNet(DenseHead):
    """Stages of 3×3 convolution, norm and activation, each ending in a 2×2 max pool, then an MLP."""

    type: Literal["convnet"] = "convnet"
    channels: list[Count] = Field(default=[32, 64], min_length=1)
    """The channels of each stage."""
    convs_per_stage: Count = 1
    """The convolutions before each pool."""

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        side, bias = min(self._image(data)[1:]), self.has_bias_before(norm)
        for channels in self.channels:
            for _ in range(self.convs_per_stage):
                yield from (Conv(channels=channels, bias=bias), NormSlot(), ACTIVATIONS[self.activation])
            if side >= 2:
                side //= 2
                yield MaxPool()
        yield Flatten()
        yield from self._head(bias)


@PRESETS.register
class ResNet(StockPreset):
    """He et al.'s network for small images: three stages of basic blocks, with projected shortcuts."""

    type: Literal["resnet"] = "resnet"
    depth: Annotated[Count, Field(le=10_000)] = 20
    """Layers with weights, 6n + 2 for n blocks in each stage: 8, 14, 20, 32, 56 and so on."""
    width: Annotated[Count, Field(le=100_000)] = 16
    """The channels of the first stage. Each later stage doubles them and halves the image."""

    @field_validator("depth")
    @classmethod
    def _check_depth(cls, depth: int) -> int:
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"must be 6n + 2, such as {6 * max(round((depth - 2) / 6), 1) + 2}")
        return depth

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        self._image(data)
        bias = self.has_bias_before(norm)
        yield from (Conv(channels=self.width, bias=bias), NormSlot(), ReLU())
        for stage in range(3):
            channels = self.width * 2**stage
            for block in range(self.depth // 6):
                first = Conv(channels=channels, stride=2 if stage and not block else 1, bias=bias)
                second = Conv(channels=channels, bias=bias)
                yield Residual(layers=[first, NormSlot(), ReLU(), second, NormSlot()], shortcut_bias=bias)
                yield ReLU()
        yield from (GlobalAvgPool(), Linear())
