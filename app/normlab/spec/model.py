"""The spec as a whole."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from normlab.records import RECOMMENDED, CheckpointRef
from normlab.spec.base import (
    INT32_MAX,
    AnyCase,
    Count,
    CountOrZero,
    NoBoolean,
    Pixels,
    Positive,
    SpecModel,
    typed,
)
from normlab.spec.layers import LAYERS, BaseLayer, Residual
from normlab.spec.norms import NORMS, BaseNorm, BatchNorm
from normlab.spec.presets import PRESETS, Preset
from normlab.spec.training import Training
from normlab.spec.tuning import DEFAULT_TRIALS, Dimension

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
        return self


class Resources(SpecModel):
    """What a run trains on."""

    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """`auto` takes whichever worker is free."""
    ranks: Annotated[Count, Field(le=64)] = 1
    """Data-parallel processes, on one worker's devices."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """CPU threads for each rank. By default the worker chooses, from the network's size and its cores."""
    stack: bool = True
    """Whether a worker may train it in one wide network with like runs, which changes only its speed."""


class Checkpoints(SpecModel):
    """What a run saves."""

    onnx: bool = False
    """Whether to write model.onnx too."""
    every_seconds: Positive = 30.0
    """How often the state for resuming is saved."""


class Spec(SpecModel):
    """An experiment: it expands into one run for each combination of `sweep` and `seeds`."""

    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """A title for the experiment."""
    tags: list[str] = Field(default=[])
    """The experiment's tags, by which it and its runs can be found. A rerun does not inherit them."""
    notes: str = ""
    """The experiment's notes, such as why it is run."""
    dataset: str = Field(min_length=1, max_length=200, examples=["digits"])
    """`digits`, or the name of an uploaded dataset."""
    network: Network
    """The network to train."""
    training: Training = Training()
    """How to train it."""
    resources: Resources = Resources()
    """Where to train it."""
    checkpoints: Checkpoints = Checkpoints()
    """What to save."""
    priority: Annotated[int, Field(ge=-INT32_MAX, le=INT32_MAX), NoBoolean] = 0
    """Your runs with a higher priority start first. Only an administrator's counts across people."""
    seeds: list[CountOrZero] = Field(default=[0], min_length=1)
    """One run is trained for each seed, at each point of the sweep."""
    sweep: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default={})
    """Dotted paths into this spec, each with the values to try. Every combination is trained."""
    tune: dict[str, Dimension] = Field(default={})
    """Dotted paths, each with a range or a list of values. [Tuning](tuning.md) finds the best for each point
    of the sweep, and the point's seeds are trained with those."""
    trials: Count = DEFAULT_TRIALS
    """How many sets of values `tune` tries at each point."""

    @field_validator("seeds")
    @classmethod
    def _check_seeds(cls, seeds: list[int]) -> list[int]:
        seed, count = Counter(seeds).most_common(1)[0]
        if count > 1:
            raise ValueError(f"seed {seed} is repeated, and would give the same run again; remove it")
        return seeds
