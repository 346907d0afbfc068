"""The network as a run starts with it: random, pretrained, or from another run's checkpoint."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from normlab.datasets.format import Manifest
from normlab.spec import Network, NetworkPlan
from normlab.spec.architecture import is_under
from normlab.spec.sources import fresh_layers
from normlab_workers.models.network import INPUT_KEY, OUTPUT_KEY, build_network
from normlab_workers.models.weights import restore_network


def initial_network(
    network: Network, plan: NetworkPlan, manifest: Manifest, first_weights: Path | None, device: torch.device
) -> nn.Module:
    if first_weights is None:
        model = build_network(plan, manifest, device)
    elif network.start_from is None:
        model = build_network(plan, manifest, device, pretrained=load_file(first_weights))
    else:
        model = build_network(plan, manifest, device)
        _take_checkpoint(model, plan, manifest, first_weights)
    for key, parameter in model.named_parameters():
        if plan.freezes(network.freeze, key):
            parameter.requires_grad_(False)
    return model


def _take_checkpoint(model: nn.Module, plan: NetworkPlan, manifest: Manifest, path: Path) -> None:
    """Planning has checked that the weights fit. A norm of another kind takes those that it has a use for."""
    earlier = restore_network(path)
    if plan.architecture is not None:
        from normlab.pretrained.modules import resize  # Not at the top: timm is optional.

        assert earlier.plan.image_size is not None
        assert plan.image_size is not None
        with torch.no_grad():
            resize(earlier.module, earlier.plan.image_size, plan.image_size)
    # The scaling of inputs and targets belongs to the data.
    fresh = [
        INPUT_KEY,
        OUTPUT_KEY,
        *fresh_layers(plan, manifest.facts(), earlier.plan, earlier.manifest.facts()),
    ]
    own, norms = model.state_dict(), [planned.name for planned in plan.walk() if planned.is_norm]
    taken = {
        key: tensor
        for key, tensor in earlier.module.state_dict().items()
        if key in own
        and not is_under(key, fresh)
        and (tensor.shape == own[key].shape or not is_under(key, norms))
    }
    model.load_state_dict(taken, strict=False)
