"""Holds a stack's tensors while it trains: a row for each run, in one wide tensor of each kind."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class StackedTensors:
    """A run's own tensors go stale between `take` and `give_back`. It never computes on a view of these."""

    def __init__(self, runs: int) -> None:
        self._pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(runs)]
        self._parameters: dict[Tensor, Tensor] = {}

    def rows(self, tensors: Sequence[Tensor], first: int = 0) -> Tensor:
        """Room for one tensor of each run from the `first` on, in the layout that they have."""
        shape, strides = (len(tensors), *tensors[0].shape), (tensors[0].numel(), *tensors[0].stride())
        wide = tensors[0].new_empty_strided(shape, strides)
        self.pair(tensors, wide.unbind(), first)
        if isinstance(tensors[0], nn.Parameter) and tensors[0].requires_grad:
            wide.grad = torch.zeros_like(wide)
            self._parameters |= dict.fromkeys(tensors, wide)
        return wide

    def pair(self, tensors: Sequence[Tensor], places: Sequence[Tensor], first: int) -> None:
        for run, pair in enumerate(zip(tensors, places, strict=True), first):
            self._pairs[run].append(pair)

    def rows_of(self, parameter: Tensor) -> Tensor:
        """Those of every run, with their gradients as `grad`."""
        return self._parameters[parameter]

    @torch.no_grad()
    def take(self, run: int) -> None:
        for own, row in self._pairs[run]:
            row.copy_(own)

    @torch.no_grad()
    def give_back(self, run: int) -> None:
        for own, row in self._pairs[run]:
            own.copy_(row)

    def gradients(self) -> list[Tensor]:
        return [wide.grad for wide in dict.fromkeys(self._parameters.values()) if wide.grad is not None]


def view_of(wide: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """A part or another shape of it, whose `grad` is the same view of the wide gradient."""
    if wide.grad is None:
        return select(wide)
    view = nn.Parameter(select(wide))
    view.grad = select(wide.grad)
    return view
