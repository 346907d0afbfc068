"""Turns drawn batches into what the probes take: a split, and the regime that training had."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measuring.copies import WithoutDropout, device_of, light_copy, private_randomness
from normlab.diagnosis.measuring.splits import (
    Forward,
    Regime,
    Split,
    leaves,
    main_input,
    map_leaves,
    shuffled,
    tensors_in,
    window_size,
)
from normlab.diagnosis.measuring.survey import are_close
from normlab.diagnosis.sampling.calling import labels_of
from normlab.diagnosis.sampling.loading import Drawn, size_of, to_device

# Small samples go through in larger chunks, which is quicker and gives sound statistics from the first on.
_VALUES_IN_A_CHUNK, _LARGEST_CHUNK = 2**17, 512
_VALUES_FOR_A_TOKEN = 256
_SMALLEST_WINDOW = 4


def regrouped(drawn: Drawn, device: torch.device, output: Any, *, keep_batch_size: bool) -> Split | None:
    """The samples in shuffled chunks, if all batches are tensors that differ only in their length.

    `output` is that of the first batch.
    """
    template = drawn.batches[0]
    if len({_layout(batch) for batch in drawn.batches}) > 1 or _layout(template) is None:
        return None
    columns = [torch.cat(each)[: drawn.limit] for each in zip(*map(tensors_in, drawn.batches), strict=True)]

    def take(rows: Tensor) -> Any:
        chosen = (column[rows].to(device) for column in columns)
        return map_leaves(lambda _: next(chosen), template)

    x = main_input(template)
    width = 1 if x is None or x.is_floating_point() or x.element_size() == 1 else _VALUES_FOR_A_TOKEN
    values = [each.numel() // size_of(template) for each in tensors_in(output)]
    values += [column[0].numel() * width for column in columns]
    affordable = min(_VALUES_IN_A_CHUNK // max(*values, 1), _LARGEST_CHUNK)
    size = size_of(template) if keep_batch_size else max(size_of(template), affordable)
    loaded = _batches_within(drawn, len(columns[0]))
    if len(loaded) > 1 and len(loaded[-1]) == 1 < len(loaded[0]):  # A batch norm refuses a single row.
        loaded[-2:] = [torch.cat(loaded[-2:])]
    return Split(take, shuffled(len(columns[0])).split(size), None, as_loaded=loaded)


def as_given(drawn: Drawn, device: torch.device) -> Split:
    """The batches themselves, in shuffled order."""
    rows = _rows_of_batches(drawn)
    rows = rows[:-1] if len(rows) > 1 and rows[-1][-1] >= drawn.limit else rows
    by_first_row = {int(part[0]): batch for part, batch in zip(rows, drawn.batches, strict=False)}
    parts = [rows[index] for index in shuffled(len(rows)).tolist()]
    return Split(lambda part: to_device(by_first_row[int(part[0])], device), parts, None, can_regroup=False)


def rows_are_samples(model: nn.Module, forward: Forward, split: Split) -> bool:
    """Whether swapping two rows of the input only swaps them in the output, unlike time steps or a graph."""
    copied, rows = light_copy(model), split.rows[:2]

    def run(rows: Tensor) -> list[Tensor]:
        with private_randomness(device_of(model)), WithoutDropout():
            return [each for each in tensors_in(forward(copied, split.take(rows))) if each.dim()]

    try:
        pairs = list(zip(run(rows), run(rows.flip(0)), strict=True))
    except Exception:  # If the model cannot take whole batches either, that error is raised later.
        return False
    return all(are_close(a, b.flip(0)) for a, b in pairs[:1])


def regime_of(drawn: Drawn, split: Split, has_classes: bool) -> Regime:
    batches = _batches_within(drawn, len(split))
    batch_size = int(torch.tensor([size_of(batch) for batch in drawn.batches]).mode().values)
    ranks = torch.distributed.get_world_size() if _is_distributed() else 1
    if len(batches) < 2:  # Where an epoch is one batch, the order of its rows means nothing.
        return Regime(batch_size * ranks, ranks)

    size = window_size(batch_size, len(split))
    size, runs = (
        (min(size, batch_size), batches) if batch_size >= _SMALLEST_WINDOW else (size, [torch.cat(batches)])
    )
    windows = torch.cat([run[: len(run) // size * size].view(-1, size) for run in runs])
    classes = _classes(drawn.batches) if has_classes else None
    return Regime(batch_size * ranks, ranks, windows, None if classes is None else classes[windows], batches)


def _classes(batches: Sequence[Any]) -> Tensor | None:
    labels = [labels_of(batch) for batch in batches]
    return (
        torch.cat([each.flatten() for each in labels]) if labels[0].numel() == size_of(batches[0]) else None
    )


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _batches_within(drawn: Drawn, samples: int) -> list[Tensor]:
    return [part[part < samples] for part in _rows_of_batches(drawn) if part[0] < samples]


def _rows_of_batches(drawn: Drawn) -> list[Tensor]:
    sizes = [size_of(batch) for batch in drawn.batches]
    return list(torch.arange(sum(sizes)).split(sizes))


def _layout(batch: Any) -> tuple[tuple[torch.Size, torch.dtype], ...] | None:
    def has_row_for_each(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and not leaf.is_sparse and leaf.shape[:1] == (size_of(batch),)

    if not all(map(has_row_for_each, leaves(batch))):
        return None
    return tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves(batch))
