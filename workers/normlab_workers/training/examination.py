"""Runs the probes on a network that was built from a spec."""

from torch import nn

from normlab.probes.norms import Norm
from normlab.spec import NetworkPlan
from normlab.spec.norms import BaseNorm, NoNorm


def planned_norms(model: nn.Module, plan: NetworkPlan) -> list[Norm]:
    """Under the spec's own types: a `layer_norm` of images is built as a group norm, for one."""
    return [
        Norm(planned.name, model.get_submodule(planned.name), planned.layer.type, planned.input_shape)
        for planned in plan.walk()
        if isinstance(planned.layer, BaseNorm) and not isinstance(planned.layer, NoNorm)
    ]
