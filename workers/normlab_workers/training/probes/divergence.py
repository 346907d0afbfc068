"""Where a run whose loss is no longer finite went wrong."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import Divergence, Measurements
from normlab.probes.moments import ChannelMoments
from normlab.spec import NetworkPlan, Spec
from normlab_workers.training.probes.describing import describe, normalized_together
from normlab_workers.training.probes.layers import stateful_layers
from normlab_workers.training.probes.observing import shadow_of, use_batch_statistics, watching_inputs


@torch.no_grad()
def examine_divergence(
    model: nn.Module, spec: Spec, plan: NetworkPlan, inputs: Tensor, step: int
) -> Measurements:
    """Replays the batch that gave the first non-finite loss on a copy, and watches every layer."""
    if not len(inputs):
        return Measurements(steps=step, divergence=Divergence(step=step))
    layers = stateful_layers(model, plan)
    sizes = {layer.name: normalized_together(module, spec) for layer, module in layers}
    shadow = shadow_of(model)
    use_batch_statistics(
        shadow, {name: size for name, size in sizes.items() if size and len(inputs) % size == 0}
    )
    moments = {name: ChannelMoments() for name in sizes}
    with watching_inputs(shadow, {name: pooled.add for name, pooled in moments.items()}):
        broken = _first_broken_layer(shadow, plan, inputs)
    parameters = () if broken is None else model.get_submodule(broken).parameters()
    return Measurements(
        steps=step,
        layers=[describe(layer, module, spec, moments[layer.name]) for layer, module in layers],
        divergence=Divergence(
            step=step, layer=broken, weights_finite=all(_is_finite(parameter) for parameter in parameters)
        ),
    )


def _first_broken_layer(shadow: nn.Module, plan: NetworkPlan, inputs: Tensor) -> str | None:
    broken: list[str] = []

    def check(name: str, _module: nn.Module, _arguments: object, output: Tensor) -> None:
        if not broken and not _is_finite(output):
            broken.append(name)

    with ExitStack() as hooks:
        for name in (planned.name for planned in plan.walk()):
            hooks.enter_context(shadow.get_submodule(name).register_forward_hook(partial(check, name)))
        shadow(inputs)
    return broken[0] if broken else None


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())
