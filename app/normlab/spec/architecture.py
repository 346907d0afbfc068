"""What planning knows of a pretrained network. It is traced once and stored, so planning needs no torch."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from normlab.records import Record
from normlab.spec.base import Count, CountOrZero, Fraction, Number, Pixels, Positive, Shape
from normlab.spec.layers import LAYERS, BaseLayer

TIMM_NAME = r"^[a-z0-9_]{1,100}(\.[A-Za-z0-9_-]{1,100})?$"
TimmName = Annotated[str, Field(pattern=TIMM_NAME)]
"""Such as resnet18 or resnet18.a1_in1k. It has no colon, after which timm would read a place to load from."""

# A multiple of the usual strides. An image that is this much larger adds the same to every feature map.
PERIOD = 32


class BuiltInLayer(BaseLayer):
    """A layer of a pretrained network that the spec has no say in."""

    is_norm: bool = False

    def kept_values(self, shape: Shape, output: Shape) -> int:
        return LAYERS.get(self.type, BaseLayer).kept_outputs * math.prod(output)


class TracedLayer(Record):
    name: str
    """The prefix of its keys."""
    type: str
    role: Literal["batch_norm", "other_norm", "head", "parameter", "other"]
    """A `parameter` belongs to no layer, as a position embedding does."""
    input: CountOrZero
    output: CountOrZero
    """Indices into a list of `Architecture.shapes`."""
    parameter_count: CountOrZero = 0
    """A head's is for one output."""
    weights_per_output: CountOrZero = 0
    """The multiply-adds that each value of its output takes."""
    eps: Positive | None = None
    momentum: Fraction | None = None


class Architecture(Record):
    format_version: Literal[1] = 1
    name: TimmName
    image_size: Pixels
    """The side of the images that it was trained on."""
    mean: tuple[Number, Number, Number]
    std: tuple[Positive, Positive, Positive]
    """It takes (pixel − mean) / std, for red, green and blue from 0 to 1."""
    tensors: dict[str, tuple[CountOrZero, ...]]
    """The shape of each tensor in its state dict, apart from the head's."""
    layers: list[TracedLayer] = Field(min_length=1)
    """In the order in which they run."""
    shapes: dict[PositiveInt, list[tuple[Count, ...]]]
    """The shapes of one sample that occur, at each image size that was traced and worked."""
    is_periodic: bool
    """Whether the shapes at larger image sizes follow from those."""

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        needed = max(max(layer.input, layer.output) for layer in self.layers) + 1
        ranks = {tuple(map(len, shapes)) for shapes in self.shapes.values()}
        if len(ranks) != 1 or len(rank := ranks.pop()) != needed or 0 in rank:
            raise ValueError("each image size needs the shapes that the layers refer to")
        largest = max(self.shapes)
        if self.is_periodic and any(largest - less not in self.shapes for less in range(PERIOD + 1)):
            raise ValueError(f"a periodic architecture needs the shapes of {PERIOD + 1} sizes in a row")
        if not self.heads or self.shapes_at(self.image_size) is None:
            raise ValueError("an architecture needs a head, and shapes at its own image size")
        return self

    @property
    def heads(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers if layer.role == "head")

    @property
    def batch_norms(self) -> list[TracedLayer]:
        return [layer for layer in self.layers if layer.role == "batch_norm"]

    @property
    def backbone_parameter_count(self) -> int:
        statistics = ("running_mean", "running_var", "num_batches_tracked")
        return sum(math.prod(shape) for key, shape in self.tensors.items() if not key.endswith(statistics))

    def shapes_at(self, size: int) -> list[Shape] | None:
        """None if the network cannot take images of this size."""
        largest = max(self.shapes)
        if size <= largest or not self.is_periodic:
            return self.shapes.get(size)
        periods = math.ceil((size - largest) / PERIOD)
        known = (self.shapes[each] for each in (size - periods * PERIOD, largest - PERIOD, largest))
        return [
            tuple(start + periods * (high - low) for start, low, high in zip(*shapes, strict=True))
            for shapes in zip(*known, strict=True)
        ]


def is_under(key: str, prefixes: tuple[str, ...] | list[str]) -> bool:
    """By whole parts: `blocks.1` covers `blocks.1.weight`, and not `blocks.10.weight`."""
    return any(f"{key}.".startswith(f"{prefix.removesuffix('.')}.") for prefix in prefixes)
