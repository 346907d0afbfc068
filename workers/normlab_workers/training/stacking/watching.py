"""Shows each run what went into its norms in a stacked step, so that it records them as it does alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from normlab_workers.training.stacking.layers import dense_parts


class Taps:
    """While it is open, it keeps each tapped layer's input, and then that input's gradient."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Tensor]] | None = None

    def tap(self, name: str, layer: nn.Module) -> nn.Module:
        return _Tapped(layer, partial(self._keep, name))

    def open(self) -> None:
        self._seen = {}

    def show(self, models: dict[int, nn.Module], runs: int) -> None:
        """Closes, and runs the hooks on those layers of the `models`, which are by place in the stack."""
        assert self._seen is not None
        seen, self._seen = self._seen, None
        inputs, gradients = list[Tensor](), list[Tensor]()
        for name, tensors in seen.items():
            x, *gradient = (dense_parts(each, runs) for each in tensors)
            for run, model in models.items():
                _run_hooks(model.get_submodule(name), x[run].requires_grad_(bool(gradient)))
            if gradient:
                inputs += [x[run] for run in models]
                gradients += [gradient[0][run] for run in models]
        if inputs:
            torch.autograd.backward(inputs, gradients)

    def _keep(self, name: str, x: Tensor) -> None:
        if self._seen is not None:
            self._seen[name] = [x.detach()]
            if x.requires_grad:
                x.register_hook(self._seen[name].append)


class _Tapped(nn.Module):
    """Cheaper than a hook, which would take every call off PyTorch's fast path."""

    def __init__(self, layer: nn.Module, keep: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._forward, self._keep = layer.forward, keep

    def __call__(self, x: Tensor, *residual: Tensor) -> Tensor:
        self._keep(x)
        y: Tensor = self._forward(x, *residual)
        return y


def _run_hooks(layer: nn.Module, x: Tensor) -> None:
    """The stack has computed the layer, which must not count the batch again."""
    vars(layer)["forward"] = Tensor.detach
    try:
        layer(x)
    finally:
        del layer.forward
