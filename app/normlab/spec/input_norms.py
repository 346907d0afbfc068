"""How each kind of data may be normalized before the first layer."""

from typing import Literal

from normlab.errors import Invalid
from normlab.spec.facts import DataFacts

InputNorm = Literal["standard", "robust", "quantile", "revin", "last_value", "none"]
INPUT_NORM_PLACE = "network.input_norm"

INPUT_NORMS: dict[str, tuple[InputNorm, ...]] = {
    "table": ("standard", "robust", "quantile", "none"),
    "image": ("standard",),
    "text": ("none",),
    "signal": ("standard", "none"),
    "series": ("revin", "last_value", "standard", "none"),
}
"""A spec that names none has the first."""


def input_norm_for(given: InputNorm | None, data: DataFacts) -> InputNorm:
    choices = INPUT_NORMS[data.kind]
    if given is not None and given not in choices:
        remedy = f"use one of {', '.join(choices)}" if len(choices) > 1 else "remove it"
        raise Invalid.at(
            INPUT_NORM_PLACE, f"{given} does not apply, since the data is {data.described}; {remedy}"
        )
    return given or choices[0]
