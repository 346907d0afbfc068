"""What the probes are given besides a model: samples, a way to score them, and how training took them."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import Trial
from normlab.scores.metrics import Metric

Forward = Callable[[nn.Module, Any], Any]
"""From a model and a batch to the output."""

_OUTPUT_KEYS = ("logits", "out", "output", "predictions", "prediction")
_FEW = 4
_WINDOW_SIZES = (16, 64)
_FEWEST_WINDOWS = 16


@dataclass(frozen=True)
class Scorer:
    """A score in two steps, so that it can be taken again on parts of the samples."""

    metric: Metric
    rows: Callable[[Any, Any], Tensor]
    """From an output and its batch, what the score needs of each sample."""
    total: Callable[[Tensor], float]
    accuracy: Callable[[Tensor], float] | None = None
    by_batch: bool = False
    """Whether the samples of a batch share one value, and so count as one."""
    against_train_mode: bool = False
    """Whether `total` wants each row followed by the row that train mode gives."""
    labels: float = 1
    """How many a sample has, such as one for each token."""
    baseline: Callable[[Any, Any], Tensor] | None = None
    """Like `rows`, for a model that has learnt nothing."""
    baseline_trial: Trial = "baseline"
    ranking: "Scorer | None" = None
    """Scores the same rows without a threshold, where a class is rare."""


@dataclass(frozen=True)
class Split:
    take: Callable[[Tensor], Any]
    """The batch of these rows, on the model's device."""
    parts: Sequence[Tensor]
    """The rows of each batch, in the order to visit them."""
    scorer: Scorer | None
    can_regroup: bool = True
    """If not, `take` is only ever given one of the parts."""
    as_loaded: Sequence[Tensor] = ()
    """The rows of each batch that the user's loader gives, where the parts are others."""
    first_batch: "Split | None" = None
    """Where batches differ in shape, the samples of one can still be regrouped."""

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def rows(self) -> Tensor:
        return torch.cat(list(self.parts))

    @property
    def for_probing(self) -> "Split":
        return self.first_batch or self

    def in_batches_of(self, size: int) -> "Split":
        return replace(self, parts=self.rows.split(size)) if self.can_regroup else self

    def in_own_order(self, values: Tensor, other: "Split") -> Tensor:
        """Of values for the same samples, in the order in which `other` visits them."""
        return values[other.rows.argsort()][self.rows.argsort().argsort()]

    def chunks(self, multiple_of: int = 1) -> Iterator[tuple[Any, int]]:
        """Each batch, and how many of its samples count. The others fill it up to the multiple."""
        if multiple_of == 1 or not self.can_regroup:
            yield from ((self.take(part), len(part)) for part in self.parts)
            return
        rows = self.rows
        for part in rows.split(max(len(self.parts[0]) // multiple_of, 1) * multiple_of):
            filling = rows[torch.arange(-len(part) % multiple_of) % len(rows)]
            yield self.take(torch.cat([part, filling])), len(part)

    def few(self) -> list[Tensor]:
        """The rows of a small batch and, if possible, of another that shares only its first sample."""
        rows, size = self.rows, min(_FEW, (len(self) + 1) // 2)
        if not self.can_regroup or size < 2:
            return [self.parts[0]]
        return [rows[:size], torch.cat([rows[:1], rows[size : 2 * size - 1]])]

    def only(self, rows: Tensor) -> "Split":
        parts = (part[torch.isin(part, rows)] for part in self.parts)
        return replace(self, parts=[part for part in parts if len(part)])


@dataclass(frozen=True)
class Regime:
    """How training took its samples."""

    batch_size: int
    """Over all ranks."""
    ranks: int = 1
    windows: Tensor | None = None
    """Runs of rows that followed each other, of shape (windows, rows in each)."""
    window_classes: Tensor | None = None
    batches: Sequence[Tensor] = ()
    """The rows of each batch, where whole batches are measured."""


def shuffled(count: int) -> Tensor:
    """The same permutation every time, from a generator of its own."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def window_size(batch_size: int, samples: int) -> int:
    """About a batch. Batches of two would hide a sorted file, and huge ones would be too few."""
    shortest, longest = _WINDOW_SIZES
    return max(min(max(batch_size, shortest), longest, samples // _FEWEST_WINDOWS), 1)


def map_leaves(change: Callable[[Any], Any], nested: Any) -> Any:
    """Through tuples, lists and mappings, which keep their types."""
    if isinstance(nested, MutableMapping):
        changed = copy.copy(nested)
        for key, value in nested.items():
            changed[key] = map_leaves(change, value)
        return changed
    if isinstance(nested, tuple | list):
        items = [map_leaves(change, item) for item in nested]
        return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)
    return change(nested)


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping | tuple | list):
        for item in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(item)
    else:
        yield nested


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def predictions_of(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = next((output[key] for key in _OUTPUT_KEYS if key in output), None)
    elif isinstance(output, tuple | list) and output:
        output = output[0]  # The others are auxiliary heads, features or hidden states.
    return output if isinstance(output, Tensor) else None


def main_tensor(output: Any) -> Tensor | None:
    """The predictions, or else the first tensor."""
    predictions = predictions_of(output)
    return next(iter(tensors_in(output)), None) if predictions is None else predictions


def main_input(batch: Any) -> Tensor | None:
    """The first tensor that is no mask."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(inputs, Mapping):
        inputs = [
            value for key, value in inputs.items() if "mask" not in str(key) and "label" not in str(key)
        ]
    return next(iter(tensors_in(inputs)), None)
