"""What the families have in common."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from normlab.spec.base import AnyCase, Count, ProperFraction, SpecModel
from normlab.spec.facts import DataFacts
from normlab.spec.layers import (
    GELU,
    BaseLayer,
    Dropout,
    Linear,
    Misfit,
    NormSlot,
    ReLU,
    Sigmoid,
    Tanh,
)
from normlab.spec.norms import BaseNorm
from normlab.spec.registry import Registry

ACTIVATIONS: dict[str, BaseLayer] = {"relu": ReLU(), "gelu": GELU(), "sigmoid": Sigmoid(), "tanh": Tanh()}


class Preset(SpecModel):
    default_norm: ClassVar[BaseNorm | None] = None
    """In place of batch norm, for a spec that names no norm."""

    type: str

    def expand(self, data: DataFacts, norm: BaseNorm) -> Iterator[BaseLayer]:
        """The layers, with a `NormSlot` wherever `norm` goes. Raises `Misfit` for data that it cannot take.

        They may be of classes of its own, which need no registering unless a spec or a `Residual` lists them.
        """
        raise NotImplementedError

    def default_training(self, data: DataFacts) -> dict[str, object]:
        """Fields of `Training` that suit the family better than the usual defaults."""
        return {}


PRESETS = Registry[Preset]()


class StockPreset(Preset):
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
        if data.kind != "image":
            raise Misfit(
                f"{self.type} needs images, and the data is {data.described}; use {data.usual_preset}"
            )
        return data.features


class DenseHead(StockPreset):
    hidden_channels: list[Count] = Field(default=[128])
    """The width of each hidden linear layer."""
    activation: Annotated[Literal["relu", "gelu", "sigmoid", "tanh"], AnyCase] = "relu"
    """What follows each norm."""
    dropout: ProperFraction = 0.0
    """The probability of dropout before the last linear layer, where no norm sees it."""

    def _head(self, bias: bool) -> Iterator[BaseLayer]:
        for features in self.hidden_channels:
            yield from (Linear(features=features, bias=bias), NormSlot(), ACTIVATIONS[self.activation])
        if self.dropout:
            yield Dropout(p=self.dropout)
        yield Linear()


def checkpoint_to_keep(data: DataFacts) -> str:
    """The archives' sets leave a handful of signals to validate on, which would pick a lucky early step."""
    return "last" if data.kind == "signal" and data.val_rows < 30 else "best"
