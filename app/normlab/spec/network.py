"""The spec's `network`."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from normlab.records import RECOMMENDED, CheckpointRef
from normlab.spec.base import (
    AnyCase,
    Count,
    Pixels,
    SpecModel,
    typed,
)
from normlab.spec.input_norms import InputNorm
from normlab.spec.layers import LAYERS, BaseLayer, Residual
from normlab.spec.norms import NORMS, BaseNorm, BatchNorm
from normlab.spec.presets import PRESETS, Preset

BACKBONE = "backbone"

if TYPE_CHECKING:
    AnyNorm = BaseNorm
    AnyLayer = BaseLayer
    AnyPreset = Preset
else:
    AnyNorm, AnyLayer, AnyPreset = NORMS.union(), NORMS.union() | LAYERS.union(), PRESETS.union()

Layer = Annotated[AnyLayer, Field(discriminator="type"), typed()]
Residual.model_rebuild()

_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class StartFrom(SpecModel):
    """A finished run's checkpoint. If the classes or the task differ, the head starts afresh."""

    run: Count
    """The run's id."""
    ref: Annotated[Literal["recommended", CheckpointRef], AnyCase] = RECOMMENDED
    """Which of its checkpoints. A run's spec names the one that was [recommended](checkpoints.md)."""


class Network(SpecModel):
    """Give `layers`, a `preset` or a `pretrained` model, or take another run's network with `start_from`.

    The output is one logit for each class, or one value for regression.
    """

    norm: Annotated[AnyNorm, Field(discriminator="type"), typed("batch_norm")] = BatchNorm()
    """What every `norm` slot becomes, or every batch norm of a pretrained model. `none` removes them.
    Unless it is given, a pretrained model's are [frozen](fine-tuning.md#should-i-freeze-batch-norm)."""
    input_norm: Annotated[InputNorm, AnyCase] | None = None
    """How the data is normalized before the first layer. A [table](tables.md) takes `standard`, `robust`,
    `quantile` or `none`, a [series](sequences.md#forecasts) `revin`, `last_value`, `standard` or `none`, and
    signals `standard` or `none`."""
    layers: Annotated[list[Layer], Field(min_length=1)] | None = None
    """The layers, in order."""
    preset: Annotated[AnyPreset, Field(discriminator="type"), typed()] | None = None
    """A ready-made network, with `norm` slots."""
    pretrained: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The name of a [stored model](fine-tuning.md). Its head is replaced to fit the dataset."""
    image_size: Pixels | None = None
    """The side of the square to which the network resizes images. The default is a pretrained model's own,
    or else [the dataset's choice](datasets.md#image-files), which is 64 for photographs."""
    start_from: StartFrom | None = None
    """The checkpoint to start from. Without `layers`, `preset` or `pretrained`, every field that is not
    given here is that run's."""
    freeze: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=1000), _OneOrMore] = Field(
        default=[]
    )
    """The parameters that do not train: `backbone` for all but the head, or prefixes of their keys. Running
    statistics still move, unless the norm is `frozen`."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        given = sum(part is not None for part in (self.layers, self.preset, self.pretrained))
        if given > 1 or not (given or self.start_from):
            raise ValueError(
                "give either layers or a preset, such as preset: {type: mlp}, or else a pretrained model"
            )
        if self.norm.name is not None:
            raise ValueError("norm fills every slot, so it takes no name; name the slots instead")
        if self.preset and self.preset.default_norm and "norm" not in self.model_fields_set:
            object.__setattr__(self, "norm", self.preset.default_norm)
        return self

    @property
    def context(self) -> int | None:
        """How many characters of a text it sees."""
        return getattr(self.preset, "context", None)
