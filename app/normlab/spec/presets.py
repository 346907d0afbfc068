"""The families of networks. Each makes a whole network from a few numbers."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from normlab.spec.base import AnyCase, Count, ProperFraction, SpecModel
from normlab.spec.facts import DataFacts
from normlab.spec.layers import (
    GELU,
    BaseLayer,
    Conv,
    Dropout,
    Flatten,
    GlobalAvgPool,
    Linear,
    MaxPool,
    Misfit,
    NormSlot,
    ReLU,
    Residual,
    Sigmoid,
    Tanh,
)
from normlab.spec.norms import BaseNorm
from normlab.spec.registry import Registry

_ACTIVATIONS: dict[str, BaseLayer] = {"relu": ReLU(), "gelu": GELU(), "sigmoid": Sigmoid(), "tanh": Tanh()}


class Preset(SpecModel):
    type: str

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        """The layers, with a `NormSlot` wherever `norm` goes. Raises `Misfit` for data that it cannot take.

        They may be of classes of its own, which need no registering unless a spec or a `Residual` lists them.
        """
        raise NotImplementedError


PRESETS = Registry[Preset]()


class _StockPreset(Preset):
    bias: Annotated[bool | Literal["auto"], AnyCase] = "auto"
    """Whether the layer before each norm has a bias. With `auto` it has one where the norm learns no shift,
    but not before `l2_norm` and `normalize_scale`, whose input a bias can drown."""

    @field_validator("bias", mode="wrap")
    @classmethod
    def _check_bias(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be true, false or auto") from None

    def has_bias_before(self, norm: BaseNorm) -> bool:
        if isinstance(self.bias, bool):
            return self.bias
        return not (norm.has_bias or norm.suffers_from_bias)

    def _image(self, data: DataFacts) -> tuple[int, ...]:
        if len(data.features) == 1:
            raise Misfit(f"{self.type} needs images, and the data is a table; use mlp")
        return data.features


class _DenseHead(_StockPreset):
    hidden_channels: list[Count] = Field(default=[128])
    """The width of each hidden linear layer."""
    activation: Annotated[Literal["relu", "gelu", "sigmoid", "tanh"], AnyCase] = "relu"
    """What follows each norm."""
    dropout: ProperFraction = 0.0
    """The probability of dropout before the last linear layer, where no norm sees it."""

    def _head(self, bias: bool) -> Iterator[BaseLayer]:
        for features in self.hidden_channels:
            yield from (Linear(features=features, bias=bias), NormSlot(), _ACTIVATIONS[self.activation])
        if self.dropout:
            yield Dropout(p=self.dropout)
        yield Linear()


@PRESETS.register
class MLP(_DenseHead):
    """Linear, norm and activation for each hidden layer, then a linear classifier. Images are flattened."""

    type: Literal["mlp"] = "mlp"
    hidden_channels: list[Count] = Field(default=[128, 128])
    """The width of each hidden linear layer."""

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        if len(data.features) > 1:
            yield Flatten()
        yield from self._head(self.has_bias_before(norm))


@PRESETS.register
class ConvNet(_DenseHead):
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
                yield from (Conv(channels=channels, bias=bias), NormSlot(), _ACTIVATIONS[self.activation])
            if side >= 2:
                side //= 2
                yield MaxPool()
        yield Flatten()
        yield from self._head(bias)


@PRESETS.register
class ResNet(_StockPreset):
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
