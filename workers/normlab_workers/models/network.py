"""Puts a network together, under the keys that `torch.nn.Sequential` or timm would give its layers."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.datasets.format import Manifest
from normlab.pretrained.extra import missing_timm
from normlab.spec import NetworkPlan, PlannedLayer
from normlab.spec.layers import Block
from normlab_kernels import GroupNorm
from normlab_workers.models.fusion import fuse
from normlab_workers.models.inputs import ImageInput, TargetOutput
from normlab_workers.models.sequences import NETWORKS, ChannelScaling
from normlab_workers.models.table_input import TableInput
from normlab_workers.runtime.devices import CPU
from normlab_workers.runtime.failures import CannotTrain

INPUT_KEY, OUTPUT_KEY = "_input", "_output"  # No layer's name starts with an underscore.


def build_network(
    plan: NetworkPlan,
    manifest: Manifest,
    device: torch.device = CPU,
    pretrained: Mapping[str, Tensor] | None = None,
) -> nn.Module:
    """A module from a batch in the data's own units to logits. It draws from the CPU's generator.

    `pretrained` holds the weights of the stored model that the plan is of.
    """
    network = _from_timm(plan, manifest, pretrained) if plan.architecture else _from_layers(plan, manifest)
    layout = _layout(network, device)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            # A convolution's output follows its weight, so every later layer sees this layout.
            module.weight.data = module.weight.data.to(memory_format=layout)
    return network.to(device)


def _from_layers(plan: NetworkPlan, manifest: Manifest) -> nn.Module:
    layers = OrderedDict({**_input_layer(plan, manifest), **build_layers(plan.layers)})
    network = NETWORKS[plan.kind](layers, plan, manifest) if plan.kind in NETWORKS else nn.Sequential(layers)
    if manifest.target is not None and plan.kind != "series":
        network.add_module(OUTPUT_KEY, TargetOutput(manifest.target))
    fuse(network)
    return network


def _input_layer(plan: NetworkPlan, manifest: Manifest) -> dict[str, nn.Module]:
    match plan.kind:
        case "table":
            return {INPUT_KEY: TableInput(manifest, plan.input_norm)}
        case "image":
            return {INPUT_KEY: ImageInput(plan, manifest)}
        case "text":
            return {}
    return {INPUT_KEY: ChannelScaling(plan, manifest)}


def _from_timm(plan: NetworkPlan, manifest: Manifest, weights: Mapping[str, Tensor] | None) -> nn.Module:
    """Hooks run the scaling, since a module around the network would put a prefix on every key."""
    if advice := missing_timm("where this model is to run"):
        raise CannotTrain(advice)
    from normlab_workers.models.pretrained import build_pretrained

    network = build_pretrained(plan, weights)
    network.add_module(INPUT_KEY, ImageInput(plan, manifest))
    network.register_forward_pre_hook(_scale_input)
    if manifest.target is not None:
        network.add_module(OUTPUT_KEY, TargetOutput(manifest.target))
        network.register_forward_hook(_scale_output)
    return network


def _scale_input(network: nn.Module, arguments: tuple[Any, ...]) -> Any:
    return network.get_submodule(INPUT_KEY)(*arguments)


def _scale_output(network: nn.Module, _arguments: object, output: Tensor) -> Any:
    return network.get_submodule(OUTPUT_KEY)(output)


def build_layers(layers: Iterable[PlannedLayer]) -> OrderedDict[str, nn.Module]:
    """By their keys, and with nothing fused."""
    return OrderedDict((planned.key, _build(planned)) for planned in layers)


def norm_parameters(network: nn.Module, plan: NetworkPlan) -> set[nn.Parameter]:
    names = (planned.name for planned in plan.walk() if planned.is_norm)
    return {parameter for name in names for parameter in network.get_submodule(name).parameters()}


def uses_own_kernels(network: nn.Module) -> bool:
    return any(type(module).__module__.startswith("normlab_kernels.") for module in network.modules())


def _layout(network: nn.Module, device: torch.device) -> torch.memory_format:
    """Channels-last is the faster one, as long as every layer keeps it.

    On CUDA, PyTorch's GroupNorm does not (pytorch/pytorch#111824), and timm's subclasses of it stay in a
    converted model. Each would copy its input, and the next convolution would copy it back.
    """
    if device.type == "cpu" and any(map(_corrupts_the_heap, network.modules())):
        return torch.contiguous_format
    if any(isinstance(each, nn.GroupNorm) and not isinstance(each, GroupNorm) for each in network.modules()):
        image = torch.zeros(2, 4, 2, 2, device=device).to(memory_format=torch.channels_last)
        if not functional.group_norm(image, 2).is_contiguous(memory_format=torch.channels_last):
            return torch.contiguous_format
    return torch.channels_last


def _corrupts_the_heap(layer: nn.Module) -> bool:
    """In channels-last, its backward pass writes past a buffer (uxlfoundation/oneDNN#6035).

    That takes under 8 input channels with AVX2, and under 16 with AVX-512.
    """
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16


def _build(planned: PlannedLayer) -> nn.Module:
    if isinstance(planned.layer, Block):
        parts = {key: nn.Sequential(build_layers(part)) for key, part in planned.parts.items()}
        return planned.layer.assemble(planned.input_shape, parts)
    return planned.layer.build(planned.input_shape)
