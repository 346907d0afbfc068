"""What `tune` may search: a range of numbers, or a list of values."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from normlab.spec.base import Number, SpecModel

DEFAULT_TRIALS = 8


class Range(SpecModel):
    """The numbers from `low` to `high`. They are whole numbers if the field takes only those."""

    low: Number
    """The least value to try."""
    high: Number
    """The greatest value to try."""
    log: bool = False
    """Whether to search on a logarithmic scale, as suits a learning rate."""
    widen: bool = False
    """Whether the search goes on past an end, with a few more trials, while the best value lies there. It
    needs `log`."""
    grid: bool = False
    """Whether the trials are spaced evenly from `low` to `high`, so that every point of a sweep tries the
    same values. Nothing else can be tuned beside it."""
    whole: bool = False
    """Whether to try only whole numbers. A script's parameter needs it, since it has no field to say so."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low must be less than high, and they are {self.low:g} and {self.high:g}")
        if self.log and self.low <= 0:
            raise ValueError("a logarithmic range cannot reach 0; raise low, or list the values to try")
        if self.widen and not self.log:
            raise ValueError("only a logarithmic range can widen; add log: true")
        if self.whole and not (self.low.is_integer() and self.high.is_integer()):
            raise ValueError("a range of whole numbers needs whole numbers as low and high")
        return self

    def at(self, position: float) -> float:
        """The value at this fraction of the way from `low` to `high`."""
        if self.log:
            return self.low * math.pow(self.high / self.low, position)
        return self.low + (self.high - self.low) * position

    def position_of(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _one_message(value: object, _: ValidatorFunctionWrapHandler) -> object:
    """Each member of the union would give its own."""
    if isinstance(value, dict | Range):
        return Range.model_validate(value)
    if isinstance(value, list) and value:
        return value
    raise ValueError("must be a range, such as {low: 1e-4, high: 1, log: true}, or a list of values to try")


Dimension = Annotated[Range | Annotated[list[JsonValue], Field(min_length=1)], WrapValidator(_one_message)]


def _grid_stands_alone(space: dict[str, Dimension]) -> dict[str, Dimension]:
    if len(space) > 1 and any(isinstance(each, Range) and each.grid for each in space.values()):
        raise ValueError("a grid must be the only tuned path; sweep the others")
    return space


Space = Annotated[dict[str, Dimension], AfterValidator(_grid_stands_alone)]


def trial_budget(space: Mapping[str, Range | list[JsonValue]], whole: Collection[str], trials: int) -> int:
    """Fewer than `trials` where there are fewer combinations. `whole` are the ranges of whole numbers."""
    combinations = 1
    for path, dimension in space.items():
        if isinstance(dimension, list):
            combinations *= len(dimension)
        else:
            combinations *= int(dimension.high - dimension.low) + 1 if path in whole else trials
    return min(trials, combinations)
