"""Whether sequences were padded to one length, and a norm counts that padding in its statistics."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.diagnosis import signals
from normlab.diagnosis.measurements import LayerMeasurements, Padding
from normlab.diagnosis.measuring.copies import watching_inputs
from normlab.diagnosis.measuring.moments import ChannelMoments
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import Forward, Split, tensors_in

_SHARE_OF_NOTE = 0.1
_MOST_CHUNKS = 4


def measure_padding(
    copied: nn.Module, forward: Forward, train: Split, first: LayerMeasurements
) -> Padding | None:
    """At the first layer with running statistics."""
    norm, with_padding, without = Norm.at(copied, first.layer), ChannelMoments(), ChannelMoments()
    for batch, _ in itertools.islice(train.chunks(), _MOST_CHUNKS):
        if (real := _real_positions(batch)) is None:
            continue

        def observe(_: Norm, x: Tensor, real: Tensor = real) -> None:
            if (is_real := _at_layer(real, x)) is not None:
                values = x.movedim(1, -1).flatten(0, -2)
                with_padding.add(values)
                without.add(values[is_real])

        with watching_inputs([norm], observe):
            forward(copied, batch)
    if not without.count or (share := 1 - without.count / with_padding.count) < _SHARE_OF_NOTE:
        return None
    real_only = first.model_copy(
        update={"true_mean": without.mean.tolist(), "true_var": without.variance.tolist()}
    )
    gap = signals.gap_to(real_only, with_padding.mean.tolist(), with_padding.variance.tolist())
    if signals.running_gap(real_only).total < gap.total / 2:
        return None  # The layer is given the padding, and masks it itself.
    return Padding(share=share, layer=first.layer, mean_gap=gap.mean, variance_gap=gap.variance)


def _real_positions(batch: Any) -> Tensor | None:
    """Of shape (samples, length): by Hugging Face's mask, or by the zeros that end the first input."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(inputs, Mapping) and isinstance(mask := inputs.get("attention_mask"), Tensor):
        return mask.bool() if mask.dim() == 2 else None
    x = next(iter(tensors_in(inputs)), torch.empty(0))
    is_tokens = x.dim() == 2 and not x.is_floating_point()
    for dim in (1,) if is_tokens else (-1, 1) if x.dim() == 3 else (-1,) if x.dim() == 4 else ():
        filled = (x != 0).movedim(dim, 1).reshape(len(x), x.shape[dim], -1).any(2)
        real = filled.flip(1).cummax(1).values.flip(1)
        # A picture's black margins are on both sides, and a sparse signal has zeros all along.
        if filled[:, 0].all() and not real.all() and filled[real].float().mean() > 1 - _SHARE_OF_NOTE:
            return real
    return None


def _at_layer(real: Tensor, x: Tensor) -> Tensor | None:
    """For each row of the layer's input with its channels last, whether it is real."""
    if x.dim() == 2:
        return real.flatten() if len(x) == real.numel() else None
    if len(x) != len(real):
        return None
    along = functional.interpolate(real[:, None].float(), x.shape[-1]).bool()
    return along.view(len(x), *[1] * (x.dim() - 3), -1).expand(len(x), *x.shape[2:]).flatten()
