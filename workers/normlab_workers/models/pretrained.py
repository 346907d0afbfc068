"""timm's network under timm's keys, with the spec's norms and a head that fits the data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import normlab_kernels as kernels
from normlab.pretrained import modules
from normlab.spec import NetworkPlan
from normlab.spec.architecture import BuiltInLayer, is_under
from normlab_workers.models.fusion import FusingNorm
from normlab_workers.runtime.failures import CannotTrain


def build_pretrained(plan: NetworkPlan, weights: Mapping[str, Tensor] | None) -> nn.Module:
    """From scaled RGB images to the head's outputs. `weights` are those of the stored model."""
    architecture = plan.architecture
    assert architecture is not None
    assert plan.image_size is not None
    network: nn.Module = modules.create(
        architecture.name, architecture.image_size, plan.layers[-1].output_shape[0]
    )
    if weights is not None:
        _load(network, {key: tensor for key, tensor in weights.items() if not is_under(key, plan.head)}, plan)
    with torch.no_grad():
        modules.resize(network, architecture.image_size, plan.image_size)
    for planned in plan.layers:
        if not isinstance(planned.layer, BuiltInLayer):
            norm = planned.layer.build(planned.input_shape)
            network.set_submodule(planned.name, _in_place_of(network.get_submodule(planned.name), norm))
    return kernels.convert(network, fuse=True, verbose=False)


def _load(network: nn.Module, weights: Mapping[str, Tensor], plan: NetworkPlan) -> None:
    missing, unknown = network.load_state_dict(weights, strict=False)
    missing = [
        key for key in missing if not is_under(key, plan.head) and not key.endswith("num_batches_tracked")
    ]
    if misfits := missing + unknown:
        raise CannotTrain(
            f"This worker's timm builds the model with other keys than its file has, such as {misfits[0]}. "
            "Install the version of timm that the model was added with."
        )


def _in_place_of(original: Any, norm: nn.Module) -> nn.Module:
    """The new norm takes the values that it has a use for, and the activation that timm kept inside."""
    if not isinstance(norm, kernels.NormalizeScale):  # Its weight is no batch norm's scale.
        norm.load_state_dict(original.state_dict(), strict=False)
    if not hasattr(original, "act") or type(original.drop) is type(original.act) is nn.Identity:
        return norm
    if isinstance(norm, FusingNorm) and type(original.drop) is nn.Identity and type(original.act) is nn.ReLU:
        norm.activation = "relu"
    else:
        norm.drop, norm.act = original.drop, original.act
        norm.register_forward_hook(_activate)
    return norm


def _activate(norm: Any, _arguments: object, output: Tensor) -> Any:
    return norm.act(norm.drop(output))
