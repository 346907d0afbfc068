"""Whether sequences were padded to one length, and a norm counts that padding in its statistics."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.diagnosis import signals
from normlab.diagnosis.measurements import LayerMeasurements, Padding, SamplePadding
from normlab.diagnosis.measuring.copies import device_of, private_randomness, watching_inputs
from normlab.diagnosis.measuring.edits import in_turn
from normlab.diagnosis.measuring.moments import ChannelMoments
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import Forward, Split, main_input, main_tensor, map_leaves, tensors_in
from normlab.diagnosis.measuring.trials import Trials

_SHARE_OF_NOTE = 0.1
_MOST_CHUNKS = 4
# Relative changes, of a norm's input and of its output.
_SAME, _CHANGED = 0.01, 0.03


def measure_running_statistics(trials: Trials) -> None:
    if first := next((layer for layer in trials.measured.layers if not layer.frozen), None):
        trials.measured.padding = _in_statistics(
            trials.copy("precise"), trials.passes.forward, trials.train, first
        )


def try_without_padding(trials: Trials) -> None:
    """A norm that takes its statistics from one sample gives another output once the padding is cut off."""
    norms = [norm for norm in trials.survey.norms if not norm.can_keep_statistics]
    if not norms or not trials.val.for_probing.can_regroup:
        return
    batches = (
        batch
        for split in (trials.val, trials.train)
        for batch, _ in itertools.islice(split.chunks(), _MOST_CHUNKS)
    )
    padded = next(
        ((b, real) for b in batches if (real := _real_positions(b)) is not None and not real.all()), None
    )
    if padded is None:
        return
    batch, real = padded
    row = int(real.sum(1).where(real.any(1), real.shape[1]).argmin())
    if real.shape[1] - int(real[row].sum()) < max(_SHARE_OF_NOTE * real.shape[1], 2):
        return
    with trials.checking("that no norm counts a sample's padding"):
        found = _first_to_change(trials, norms, batch, real, row)
        if found:
            trials.measured.sample_padding = found
            # Outputs that are no plain tensor with a row for each sample have no such score.
            with suppress(ValueError):
                passes = replace(trials.passes, forward=partial(_each_without_padding, trials.passes.forward))
                trials.run("unpadded", "Without padding", in_turn(), passes=passes)


def _first_to_change(
    trials: Trials, norms: list[Norm], batch: Any, real: Tensor, row: int
) -> SamplePadding | None:
    def run(*, cut: bool) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensor | None]:
        model, seen = trials.copy(), dict[str, tuple[Tensor, Tensor]]()

        def keep(name: str, _module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            seen.setdefault(name, (tensors_in((args, kwargs))[0].clone(), tensors_in(output)[0].clone()))

        for norm in norms:
            norm.within(model).module.register_forward_hook(partial(keep, norm.name), with_kwargs=True)
        with private_randomness(device_of(model)):
            return seen, main_tensor(trials.passes.forward(model, _sample(batch, real, row, cut=cut)))

    def change(padded: Tensor, cut: Tensor) -> float:
        # A convolution's last steps reach into the padding, which is no doing of a norm.
        a, b = (_real_part(each, cut.shape, real[row], padded.shape).float() for each in (padded, cut))
        return float((a - b).norm() / b.norm())

    (padded, padded_output), (cut, cut_output) = run(cut=False), run(cut=True)
    if padded_output is None or cut_output is None:
        return None
    for name in (name for name in padded if name in cut):
        (x, y), (cut_x, cut_y) = padded[name], cut[name]
        if x.shape != cut_x.shape and change(x, cut_x) < _SAME and change(y, cut_y) > _CHANGED:
            return SamplePadding(
                layer=name,
                share=1 - float(real[row].float().mean()),
                layer_change=change(y, cut_y),
                output_change=change(padded_output, cut_output),
            )
    return None


def _real_part(x: Tensor, cut: torch.Size, real: Tensor, padded: torch.Size) -> Tensor:
    """Three quarters of the real positions, from the side that has no padding."""
    for dim in (dim for dim in range(x.dim()) if cut[dim] != padded[dim]):
        length = max(cut[dim] * 3 // 4, 1)
        x = x.narrow(dim, 0 if real[0] else -length, length)
    return x


def _sample(batch: Any, real: Tensor, row: int, *, cut: bool) -> Any:
    """A batch of just this one. Its padding is cut from every tensor that is as long as the batch's."""
    places = real[row].nonzero()
    start, end = (int(places[0]), int(places[-1]) + 1) if cut and len(places) else (0, real.shape[1])

    def part(leaf: Tensor) -> Tensor:
        leaf = leaf[row : row + 1].clone()
        dims = [dim for dim in range(1, leaf.dim()) if leaf.shape[dim] == real.shape[1]]
        return leaf.narrow(dims[-1], start, end - start) if dims else leaf

    return map_leaves(part, batch)


def _each_without_padding(forward: Forward, model: nn.Module, batch: Any) -> Any:
    """The batch's output, in which each sample has what it gets alone."""
    output, real = forward(model, batch), _real_positions(batch)
    if real is None:
        return output
    main = main_tensor(output)
    if main is None or len(main) != len(real):
        raise ValueError("The output has no row for each sample.")
    for row in (row for row in range(len(real)) if not real[row].all()):
        alone = main_tensor(forward(model, _sample(batch, real, row, cut=True)))
        assert alone is not None
        places = (slice(size) if real[row, 0] else slice(-size, None) for size in alone.shape[1:])
        main[row][tuple(places)] = alone[0]
    return output


def _in_statistics(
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
    """Of shape (samples, length): by Hugging Face's mask, or by the zeros or the token that end the input."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(inputs, Mapping) and isinstance(mask := inputs.get("attention_mask"), Tensor):
        return mask.bool() if mask.dim() == 2 else None
    if (x := main_input(batch)) is None or not x.numel():
        return None
    is_tokens = x.dim() == 2 and not x.is_floating_point()
    if is_tokens:  # The commonest last token is the one that pads.
        x = x - x[:, -1].cpu().mode().values.item()
    for dim in {2: (1,), 3: (-1, 1), 4: (-1,)}.get(x.dim(), ()):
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


PROBES = [measure_running_statistics, try_without_padding]
