"""K networks of one shape, as one."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from normlab.spec.modules import GlobalAvgPool, ResidualBlock
from normlab_kernels import GroupNorm
from normlab_kernels.geometry import summing_as_stack
from normlab_workers.models.fusion import FusingNorm
from normlab_workers.models.network import INPUT_KEY
from normlab_workers.runtime.precision import training_precision
from normlab_workers.training.data.batches import Batch
from normlab_workers.training.stacking.layers import Apart, WideLayer, WideLinear, by_run, split
from normlab_workers.training.stacking.randomness import RandomStream
from normlab_workers.training.stacking.tensors import StackedTensors

Loss = Callable[[Tensor, Tensor], Tensor]

# These round nothing, and never mix channels.
_EXACT = nn.Identity | nn.ReLU | nn.Flatten | nn.MaxPool2d
# Whether these round alike at any width depends on the kernels that PyTorch picks for a shape and a CPU.
_WIDE_FORMS: dict[type[nn.Module], Callable[[Sequence[nn.Module], StackedTensors], nn.Module]] = {
    nn.Linear: WideLinear,
    nn.Conv2d: WideLayer,
    GroupNorm: WideLayer,
    nn.AvgPool2d: WideLayer,
    GlobalAvgPool: WideLayer,
}
_LOSS = "_loss"


def widenable_parts(model: nn.Module) -> list[str]:
    return [*(name for name, layer in model.named_modules() if type(layer) in _WIDE_FORMS), _LOSS]


class StackedNetwork:
    """The `widenable_parts` named in `wide` compute all networks at once, as batch norms always do."""

    def __init__(
        self, models: Sequence[nn.Module], loss: Loss, streams: Sequence[RandomStream], wide: Collection[str]
    ) -> None:
        self.stacked = StackedTensors(len(models))
        self._models, self._loss, self._streams, self._wide = models, loss, streams, wide
        self._scaling = models[0].get_submodule(INPUT_KEY)
        self._layers = self._sequence("")
        self._gradients = self.stacked.gradients()

    def differentiate(self, batches: Sequence[Batch]) -> tuple[Sequence[Tensor], Tensor]:
        """Each network's outputs, and the losses. The gradients are left in the stacked tensors."""
        count, inputs = len(batches), torch.stack([batch.inputs for batch in batches])
        for gradient in self._gradients:
            gradient.zero_()
        with training_precision(inputs.device), summing_as_stack(count):
            x = self._scaling(inputs.flatten(0, 1)).unflatten(0, (count, -1))
            y = self._layers(x.transpose(0, 1).flatten(1, 2))
            if _LOSS in self._wide:
                y = by_run(y, count)
                mean = self._loss(y.flatten(0, 1), torch.cat([batch.targets for batch in batches]))
                (count * mean).backward()
                outputs = y.detach().unbind()
                return outputs, self._losses(outputs, batches)
            losses = self._losses(outputs := split(y, count), batches)
            losses.sum().backward()
            return outputs, losses.detach()

    def _losses(self, outputs: Sequence[Tensor], batches: Sequence[Batch]) -> Tensor:
        return torch.stack(
            [self._loss(own, batch.targets) for own, batch in zip(outputs, batches, strict=True)]
        )

    def _sequence(self, name: str) -> nn.Sequential:
        keys = [key for key, _ in self._models[0].get_submodule(name).named_children() if key != INPUT_KEY]
        return nn.Sequential(*(self._stacked(f"{name}.{key}" if name else key) for key in keys))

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
