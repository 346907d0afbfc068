"""The spec as a whole."""

from collections import Counter
from typing import Annotated, Literal, Protocol

from pydantic import AfterValidator, Field, JsonValue

from normlab.spec.base import (
    INT32_MAX,
    AnyCase,
    Count,
    CountOrZero,
    NoBoolean,
    Positive,
    SpecModel,
)
from normlab.spec.network import Network
from normlab.spec.training import Training
from normlab.spec.tuning import DEFAULT_TRIALS, Dimension, Space


def _without_repeats(seeds: list[int]) -> list[int]:
    seed, count = Counter(seeds).most_common(1)[0]
    if count > 1:
        raise ValueError(f"seed {seed} is repeated, and would give the same run again; remove it")
    return seeds


Title = Annotated[str, Field(min_length=1, max_length=200)]
Priority = Annotated[int, Field(ge=-INT32_MAX, le=INT32_MAX), NoBoolean]
Seeds = Annotated[list[CountOrZero], Field(min_length=1), AfterValidator(_without_repeats)]
Sweep = dict[str, Annotated[list[JsonValue], Field(min_length=1)]]


class Expanding(Protocol):
    """What says which runs there are, in a network's spec and in a script's."""

    @property
    def seeds(self) -> list[int]: ...
    @property
    def sweep(self) -> Sweep: ...
    @property
    def one_at_a_time(self) -> list[str]: ...
    @property
    def tune(self) -> dict[str, Dimension]: ...
    @property
    def trials(self) -> int: ...
    def model_dump_json(self, *, exclude: set[str]) -> str: ...


class Resources(SpecModel):
    """What a run trains on."""

    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """`auto` takes whichever worker is free."""
    nodes: Annotated[Count, Field(le=256)] = 1
    """The workers that [train it together](nodes.md)."""
    ranks: Annotated[Count, Field(le=64)] = 1
    """Data-parallel processes, on each worker's devices."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """CPU threads for each rank. By default the worker chooses, from the network's size and its cores."""
    stack: bool = True
    """Whether a worker may train it in one wide network with like runs, which changes only its speed."""

    @property
    def world_size(self) -> int:
        """The ranks of the whole run."""
        return self.nodes * self.ranks


class Checkpoints(SpecModel):
    """What a run saves."""

    onnx: bool = False
    """Whether to write model.onnx too."""
    every_seconds: Positive = 30.0
    """How often the state for resuming is saved."""


class Spec(SpecModel):
    """An experiment: it expands into one run for each combination of `sweep` and `seeds`."""

    name: Title | None = None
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
    priority: Priority = 0
    """Your runs with a higher priority start first. Only an administrator's counts across people."""
    seeds: Seeds = Field(default=[0])
    """One run is trained for each seed, at each point of the sweep."""
    sweep: Sweep = Field(default={})
    """Dotted paths into this spec, each with the values to try. Every combination is trained."""
    one_at_a_time: list[str] = Field(default=[], max_length=100)
    """Swept paths that are not crossed with each other: while one of them tries its values, the others keep
    their first."""
    tune: Space = Field(default={})
    """Dotted paths, each with a range or a list of values. [Tuning](tuning.md) finds the best for each point
    of the sweep, and the point's seeds are trained with those."""
    trials: Count = DEFAULT_TRIALS
    """How many sets of values `tune` tries at each point."""
    prune: bool = True
    """Whether a trial that is far behind is stopped early. Without it, every trial's score is a final one."""
