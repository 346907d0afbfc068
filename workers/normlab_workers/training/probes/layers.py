"""What the probes need to know of a network's plan."""

import math
from dataclasses import dataclass

from torch import nn

from normlab.spec import NetworkPlan, Shape
from normlab.spec.layers import Dropout
from normlab.spec.norms import BaseNorm, NoNorm
from normlab_workers.training.probes.observing import StatefulNorm, has_running_statistics


@dataclass(frozen=True)
class NormLayer:
    name: str
    type: str
    place: str
    """Where the spec holds its settings."""
    input_shape: Shape
    dropouts: tuple[str, ...]
    """The places of the dropout rates since the previous normalization layer."""

    @property
    def channels(self) -> int:
        return self.input_shape[0]


def norm_layers(plan: NetworkPlan) -> list[NormLayer]:
    layers: list[NormLayer] = []
    dropouts: tuple[str, ...] = ()
    for planned in plan.walk():
        layer = planned.layer
        if isinstance(layer, Dropout) and layer.p:
            dropouts += (f"{planned.place}.p",)
        elif isinstance(layer, BaseNorm) and not isinstance(layer, NoNorm):
            layers.append(
                NormLayer(planned.name, layer.type, planned.options_place, planned.input_shape, dropouts)
            )
            dropouts = ()
    return layers


def stateful_layers(model: nn.Module, plan: NetworkPlan) -> list[tuple[NormLayer, StatefulNorm]]:
    modules = ((layer, model.get_submodule(layer.name)) for layer in norm_layers(plan))
    return [(layer, module) for layer, module in modules if has_running_statistics(module)]


def largest_activation(plan: NetworkPlan) -> int:
    """The most values that one sample has at any layer."""
    return max(
        math.prod(shape) for planned in plan.walk() for shape in (planned.input_shape, planned.output_shape)
    )
