"""The convolutional network for signals."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, model_validator

from normlab.spec.base import Count, Pixels
from normlab.spec.facts import DataFacts
from normlab.spec.layers import BaseLayer, Conv, GlobalAvgPool, Linear, Misfit, NormSlot, ReLU
from normlab.spec.norms import BaseNorm
from normlab.spec.presets.base import PRESETS, StockPreset, checkpoint_to_keep
from normlab.spec.training import AdamW

# The archives' sets have tens of samples, and global pooling learns slowly from so few.
_FEWEST_STEPS, _EPOCHS, _MOST_STEPS = 1500, 30, 20_000
_BATCH_SIZE = 16


@PRESETS.register
class FCN(StockPreset):
    """Wang et al.'s network for signals: convolution, norm and ReLU for each stage, then a global average."""

    type: Literal["fcn"] = "fcn"
    channels: list[Count] = Field(default=[128, 256, 128], min_length=1)
    """The channels of each stage."""
    kernels: list[Pixels] = Field(default=[8, 5, 3])
    """The length of each stage's kernel."""

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len(self.kernels) != len(self.channels):
            raise ValueError(f"channels has {len(self.channels)} stages; give as many kernels")
        return self

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        if data.kind not in ("signal", "series"):
            raise Misfit(f"fcn needs signals, and the data is {data.described}; use {data.usual_preset}")
        bias = self.has_bias_before(norm)
        for channels, kernel in zip(self.channels, self.kernels, strict=True):
            yield from (Conv(channels=channels, kernel=kernel, bias=bias), NormSlot(), ReLU())
        yield from (GlobalAvgPool(), Linear())

    def default_training(self, data: DataFacts) -> dict[str, object]:
        steps = min(max(_EPOCHS * data.train_rows // _BATCH_SIZE, _FEWEST_STEPS), _MOST_STEPS)
        return {
            "optimizer": AdamW(),
            "batch_size": _BATCH_SIZE,
            "steps": steps,
            "keep": checkpoint_to_keep(data),
        }
