"""Holds a stack's tensors while it trains: a row for each run, in one wide tensor of each kind."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

VECTOR_VALUES = 16

Part = Literal["model", "optimizer"]


class StackedTensors:
    """A run's own tensors go stale between `take` and `give_back`. It never computes on a view of these."""

    def __init__(self, runs: int) -> None:
        self._places: dict[tuple[int, Part], tuple[list[Tensor], list[Tensor]]] = {
            (run, part): ([], []) for run in range(runs) for part in get_args(Part)
        }
        self.overwritten: set[Tensor] = set()
        """The wide tensors whose gradients a step replaces. It adds to those of the others."""
        self._fresh: set[tuple[int, Part]] = set()
        self._parameters: dict[Tensor, Tensor] = {}

    def rows(self, tensors: Sequence[Tensor], first: int = 0, part: Part = "model") -> Tensor:
        """Room for one tensor of each run from the `first` on, in the layout that they have."""
        shape, strides = (len(tensors), *tensors[0].shape), (tensors[0].numel(), *tensors[0].stride())
        wide = tensors[0].new_empty_strided(shape, strides)
        self.pair(tensors, wide.unbind(), first, part)
        if isinstance(tensors[0], nn.Parameter) and tensors[0].requires_grad:
            wide.grad = torch.zeros_like(wide)
            self._parameters |= dict.fromkeys(tensors, wide)
        return wide

    def pair(self, tensors: Sequence[Tensor], places: Sequence[Tensor], first: int, part: Part) -> None:
        for run, (tensor, place) in enumerate(zip(tensors, places, strict=True), first):
            own, rows = self._places[run, part]
            own.append(tensor)
            rows.append(place)

    def rows_of(self, parameter: Tensor) -> Tensor:
        """Those of every run, with their gradients as `grad`."""
        return self._parameters[parameter]

    @torch.no_grad()
    def take(self, run: int) -> None:
        for part in get_args(Part):
            own, rows = self._places[run, part]
            _copy(rows, own)

    @torch.no_grad()
    def give_back(self, run: int, part: Part) -> None:
        if (run, part) not in self._fresh:
            _copy(*self._places[run, part])
            self._fresh.add((run, part))

    def mark_stale(self) -> None:
        self._fresh.clear()

    def gradients_to_clear(self) -> list[Tensor]:
        added_to = set(self._parameters.values()) - self.overwritten
        return [wide.grad for wide in added_to if wide.grad is not None]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def view_of(wide: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """A part or another shape of it, whose `grad` is the same view of the wide gradient."""
    if wide.grad is None:
        return select(wide)
    view = nn.Parameter(select(wide))
    view.grad = select(wide.grad)
    return view
