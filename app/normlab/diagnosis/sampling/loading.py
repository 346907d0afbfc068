"""Draws a bounded number of samples from any iterable of batches, and keeps them on the host."""

import copy
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from normlab.diagnosis.measuring.splits import map_leaves, tensors_in

DEFAULT_SAMPLES = 2048
DEFAULT_BYTES = 2**30
# Walking a sampler loads nothing, but some have no end.
_MOST_INDICES = 2_000_000


@dataclass(frozen=True)
class Drawn:
    batches: list[Any]
    limit: int
    """The most samples to use. The last batch may reach past it."""
    rows: int = 0
    """In the whole of the data; 0 if that is not known."""
    is_fair: bool = True
    """Whether they stand for the data as it is: not augmented, and not a few runs of a sorted file."""


def draw(data: Iterable[Any], name: str, samples: int | None, *, keep_batches: bool) -> Drawn:
    """From all over the data, where it allows that: its first batches may be of a single class.

    With `keep_batches`, each is a batch that the data would give; otherwise single samples are drawn.
    """
    _check_is_batches(data, name)
    if _can_skip(data):
        assert isinstance(data, DataLoader)
        with _keeping_generators(data):
            drawn = _from_loader(data, samples, keep_batches)
    elif isinstance(data, Sequence) and data:
        limit = _limit(data[0], samples)
        chosen = _spread(len(data), math.ceil(limit / size_of(data[0])))
        batches = _up_to((data[index] for index in chosen), limit)
        drawn = Drawn(
            batches, limit, sum(map(size_of, data)) if isinstance(data, list) else 0, len(chosen) == len(data)
        )
    else:
        with _keeping_generators(data):
            drawn = _from_iterator(iter(data), samples)
    if not drawn.batches:
        raise ValueError(f"{name} gave no batch. If it is a generator, it may have been used up.")
    return drawn


def size_of(batch: Any) -> int:
    """A vector of labels is the surest sign, since some inputs have their time steps in front."""
    items = (
        list(batch.values())
        if isinstance(batch, Mapping)
        else batch
        if isinstance(batch, tuple | list)
        else [batch]
    )
    vectors = (item for item in items if isinstance(item, Tensor | np.ndarray) and item.ndim == 1)
    first = next(vectors, items[0] if items else ())
    if isinstance(first, Mapping):
        return size_of(first)
    is_scalar = isinstance(first, Tensor | np.ndarray) and first.ndim == 0
    return max(len(first), 1) if isinstance(first, Sized) and not is_scalar else 1


def to_device(batch: Any, device: torch.device) -> Any:
    """A copy, since a model may change its input in place and a loader may reuse its memory."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            return torch.tensor(leaf, device=device)
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True)
        return copy.copy(leaf).to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, batch)


def _check_is_batches(data: object, name: str) -> None:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError(
            f"{name} is a Dataset, which gives single samples. Pass DataLoader(dataset, batch_size=...)."
        )
    is_one_pair = isinstance(data, tuple) and len({getattr(each, "ndim", None) for each in data}) > 1
    if is_one_pair or isinstance(data, Tensor | np.ndarray | Mapping | str) or not isinstance(data, Iterable):
        raise TypeError(f"{name} must be an iterable of batches, such as a DataLoader or [(x, y), ...].")


def _can_skip(data: object) -> bool:
    """Whether it is a loader that does nothing but load what its sampler names."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and not isinstance(data.dataset, IterableDataset)
        and data.batch_sampler is not None
    )


def _from_loader(loader: DataLoader[Any], samples: int | None, keep_batches: bool) -> Drawn:
    def load(index_batches: list[Any]) -> DataLoader[Any]:
        options = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
        return DataLoader(
            loader.dataset, batch_sampler=index_batches, **{o: getattr(loader, o) for o in options}
        )

    assert loader.batch_sampler is not None
    every = iter(loader.batch_sampler)
    if (first := next(every, None)) is None:
        return Drawn([], 0)
    once, again = (to_device(batch, torch.device("cpu")) for batch in load([first, first]))
    limit, size = _limit(once, samples), len(first)
    every = itertools.chain([first], every)
    if keep_batches or loader.batch_size is None:
        chosen, rows = _reservoir(every, math.ceil(limit / size), _MOST_INDICES // size, len)
    else:
        indices, rows = _reservoir(itertools.chain.from_iterable(every), limit, _MOST_INDICES, lambda _: 1)
        chosen = [indices[start : start + size] for start in range(0, len(indices), size)]
    is_augmented = not all(map(torch.equal, tensors_in(once), tensors_in(again)))
    return Drawn(_up_to(load(chosen), limit), limit, rows if rows < _MOST_INDICES else 0, not is_augmented)


def _reservoir(
    items: Iterator[Any], count: int, most: int, size: Callable[[Any], int]
) -> tuple[list[Any], int]:
    """A random choice in the original order, and the size of all. Every k-th could be all of one kind."""
    chance, kept, total = random.Random(0), list[tuple[int, Any]](), 0
    for place, item in enumerate(itertools.islice(items, most + 1)):
        total += size(item)
        if place < count:
            kept.append((place, item))
        elif (slot := chance.randrange(place + 1)) < count:
            kept[slot] = place, item
    return [item for _, item in sorted(kept, key=lambda pair: pair[0])], total


def _spread(length: int, count: int) -> list[int]:
    return sorted(random.Random(0).sample(range(length), min(count, length)))


def _from_iterator(batches: Iterator[Any], samples: int | None) -> Drawn:
    first = list(itertools.islice(batches, 1))
    limit = _limit(first[0], samples) if first else 0
    kept = _up_to(itertools.chain(first, batches), limit)
    count = sum(map(size_of, kept))
    return Drawn(kept, limit, count if count < limit else 0, count < limit)


def _limit(batch: Any, samples: int | None) -> int:
    size = sum(tensor.nbytes for tensor in tensors_in(batch)) / size_of(batch)
    return samples or max(min(DEFAULT_SAMPLES, int(DEFAULT_BYTES / max(size, 1))), size_of(batch))


def _up_to(batches: Iterable[Any], limit: int) -> list[Any]:
    kept, count = [], 0
    for batch in batches:
        kept.append(to_device(batch, torch.device("cpu")))
        if (count := count + size_of(batch)) >= limit:
            break
    return kept


@contextmanager
def _keeping_generators(loader: object) -> Iterator[None]:
    """So that the user's next epoch is shuffled as it would have been."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (
        loader,
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    )
    generators = (getattr(owner, "generator", None) for owner in owners)
    states = [(each, each.get_state()) for each in generators if isinstance(each, torch.Generator)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
