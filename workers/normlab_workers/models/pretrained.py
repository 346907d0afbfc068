"""timm's network under timm's keys, with the spec's norms and a head that fits the data."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

import normlab_kernels as kernels
from normlab.pretrained import modules
from normlab.spec import NetworkPlan
from normlab.spec.architecture import BuiltInLayer, is_under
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
    if norms := {each.name: each for each in plan.layers if not isinstance(each.layer, BuiltInLayer)}:
        kernels.swap_norms(
            network, lambda name, _: norms[name].layer.build(norms[name].input_shape), only=norms
        )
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
