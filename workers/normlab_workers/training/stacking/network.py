"""K networks of one shape, as one."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from normlab.spec.modules import GlobalAvgPool, ResidualBlock
from normlab_kernels import GroupNorm
from normlab_kernels.geometry import summing_as_stack
from normlab_workers.models.fusion import FusingNorm
from normlab_workers.models.inputs import TargetOutput
from normlab_workers.models.network import INPUT_KEY
from normlab_workers.runtime.precision import training_precision
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.stacking.layers import (
    Apart,
    Shared,
    WideConvolution,
    WideLayer,
    WideLinear,
    by_run,
    split,
)
from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.stacking.tensors import StackedTensors
from normlab_workers.training.stacking.watching import Taps

Loss = Callable[[Tensor, Tensor], Tensor]

# These round nothing, and never mix channels.
_EXACT = nn.Identity | nn.ReLU | nn.Flatten | nn.MaxPool2d
# Whether these round alike at any width depends on the kernels that PyTorch picks for a shape and a CPU.
_WIDE_FORMS: dict[type[nn.Module], Callable[[Sequence[nn.Module], StackedTensors], nn.Module]] = {
    nn.Linear: WideLinear,
    nn.Conv2d: WideConvolution,
    GroupNorm: WideLayer,
    nn.AvgPool2d: WideLayer,
    GlobalAvgPool: WideLayer,
    TargetOutput: Shared,
}
_LOSS = "_loss"


def widenable_parts(model: nn.Module) -> list[str]:
    return [*(name for name, layer in model.named_modules() if type(layer) in _WIDE_FORMS), _LOSS]


def by_step(batches: Sequence[Batch], steps: int) -> tuple[Tensor, Tensor]:
    """From each run's rows for so many steps, the inputs and the targets as (steps, runs, rows, ...)."""

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.stack([each.view(steps, -1, *each.shape[1:]) for each in tensors], 1)

    return joined([batch.inputs for batch in batches]), joined([batch.targets for batch in batches])


class StackedNetwork:
    """The `widenable_parts` named in `wide` compute all networks at once, as batch norms always do."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        loss: Loss,
        streams: Sequence[RandomStream],
        wide: Collection[str],
        norms: Collection[str] = (),
    ) -> None:
        self.stacked = StackedTensors(len(models))
        self.taps = Taps()
        """On the `norms`."""
        self._models, self._loss, self._streams, self._wide, self._norms = models, loss, streams, wide, norms
        self._scaling = models[0].get_submodule(INPUT_KEY)
        self._layers = self._sequence("")
        self._gradients = self.stacked.gradients_to_clear()

    def differentiate(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the losses, by run as the arguments are. The gradients are in `stacked`."""
        count = len(inputs)
        self.stacked.mark_stale()
        for gradient in self._gradients:
            gradient.zero_()
        with training_precision(inputs.device), summing_as_stack(count):
            x = self._scaling(inputs.flatten(0, 1)).unflatten(0, (count, -1))
            y = self._layers(x.transpose(0, 1).flatten(1, 2))
            if _LOSS in self._wide:
                y = by_run(y, count)
                (count * self._loss(y.flatten(0, 1), targets.flatten(0, 1))).backward()
                return (y := y.detach()), self._losses(y.unbind(), targets)
            losses = self._losses(split(y, count), targets)
            losses.sum().backward()
            return by_run(y.detach(), count), losses.detach()

    def _losses(self, outputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        return torch.stack(list(map(self._loss, outputs, targets.unbind())))

    def _sequence(self, name: str) -> nn.Sequential:
        keys = [key for key, _ in self._models[0].get_submodule(name).named_children() if key != INPUT_KEY]
        layers = {each: self._stacked(each) for each in (f"{name}.{key}" if name else key for key in keys)}
        taps = {each: self.taps.tap(each, layer) for each, layer in layers.items() if each in self._norms}
        # What `fuse` has folded into a norm would still cost a call.
        return nn.Sequential(*(each for each in (layers | taps).values() if type(each) is not nn.Identity))

    def _stacked(self, name: str) -> nn.Module:
        layers = [model.get_submodule(name) for model in self._models]
        first = layers[0]
        if isinstance(first, ResidualBlock):
            block = ResidualBlock(self._sequence(f"{name}.body"), self._sequence(f"{name}.shortcut"))
            block.norm_adds = first.norm_adds
            return block
        if isinstance(first, _EXACT):
            return first
        if isinstance(first, FusingNorm):
            return WideLayer(layers, self.stacked)
        if name in self._wide:
            return _WIDE_FORMS[type(first)](layers, self.stacked)
        return Apart(layers, self.stacked, self._streams)
