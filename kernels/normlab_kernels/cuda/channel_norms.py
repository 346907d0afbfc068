"""Batch, group and instance norm and the online layer, as launches. Arguments are in the kernels' order."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from normlab_kernels.backend import BatchNormOptions, Control, Gradients, OnlineOptions, Running
from normlab_kernels.cuda.launch import Argument, Launcher
from normlab_kernels.cuda.passes import CORRECTION, GRADIENT_SUMS, MOMENTS, Passes, PassesBySample
from normlab_kernels.cuda.tiling import Planner, Slices
from normlab_kernels.geometry import Geometry


@dataclass(frozen=True)
class ChannelNorms:
    launch: Launcher
    planner: Planner

    def batch_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running | None,
        options: BatchNormOptions,
        moments: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        passes = Passes(self.launch, self.planner, _channels(x, options.groups), x, residual)
        y, statistics = torch.empty_like(x), passes.floats(options.groups, 3, x.shape[1])
        output = (x, residual, weight, bias, _activation(options), y)
        if not options.batch_statistics:
            assert running is not None
            stored = (float(options.eps), running.mean, running.var)
            passes.run("normalize_with_running", passes.streamed, *output, statistics, *stored, mask)
            return y, statistics

        estimate = (statistics, float(options.eps), options.correction, *_update(running, options))
        if moments is not None:
            passes.per_channel("import_moments", len(moments), moments, *estimate)
        elif size := options.group_channels:
            merged = (size, statistics, float(options.eps), _counts(passes, mask))
            passes.merge("merge_group_moments", _measure(passes, x, mask), *merged, shared=size)
        elif _is_plain(options, mask) and (plan := passes.on_chip(tensors=1)):
            passes.run("normalize_on_chip", plan, plan.stashed, *output, *estimate)
            return y, statistics
        else:
            passes.merge("merge_moments", _measure(passes, x, mask), *estimate, _counts(passes, mask))
        passes.run("normalize", passes.streamed, *output, statistics, 3, mask)
        return y, statistics

    def batch_norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        y: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        options: BatchNormOptions,
        sums: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Gradients:
        groups, _, channels = statistics.shape
        passes = Passes(self.launch, self.planner, _channels(x, groups), x, grad, y)
        saved = _Saved(grad, x, y, weight, bias, _activation(options), statistics, 3)
        out = _empty_gradients(passes, saved)
        if sums is None and _is_plain(options, mask) and (plan := passes.on_chip(tensors=2)):
            settings = (int(options.batch_statistics), options.correction)
            passes.run("backward_on_chip", plan, plan.stashed, *saved, *out, *settings)
            return out

        corrections = passes.floats(groups, channels, CORRECTION) if options.batch_statistics else None
        merged = (weight, corrections, out.weight, out.bias, options.correction)
        if sums is not None:
            passes.per_channel("import_sums", sums, statistics, *merged)
            passes.run("input_gradient", passes.streamed, *saved, out.x, out.residual, corrections, mask)
            return out
        partials, counts = _sum_gradients(passes, saved, out.residual, mask), _counts(passes, mask)
        if size := options.group_channels:
            passes.merge("merge_group_sums", partials, size, weight, corrections, counts, shared=size)
            merged = (weight, None, out.weight, out.bias, 0)
        passes.merge("merge_sums", partials, *merged, counts)
        _finish_backward(passes, saved, out, corrections, mask)
        return out

    def channel_moments(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        passes = Passes(self.launch, self.planner, _channels(x, 1), x)
        moments = x.new_empty((3, x.shape[1]), dtype=torch.float64)
        passes.merge("export_moments", _measure(passes, x, mask), moments, _counts(passes, mask))
        return moments

    def gradient_sums(
        self,
        grad: Tensor,
        x: Tensor,
        y: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        options: BatchNormOptions,
        mask: Tensor | None = None,
    ) -> Tensor:
        passes = Passes(self.launch, self.planner, _channels(x, 1), x, grad, y)
        saved = _Saved(grad, x, y, weight, bias, _activation(options), statistics, 3)
        sums = x.new_empty((3, x.shape[1]), dtype=torch.float64)
        passes.merge("export_sums", _sum_gradients(passes, saved, None, mask), sums, _counts(passes, mask))
        return sums

    def online_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        running: Running,
        options: OnlineOptions,
    ) -> tuple[Tensor, Tensor]:
        samples, channels = x.shape[:2]
        passes = PassesBySample(self.launch, self.planner, _channels(x, samples), x, residual)
        y, statistics = torch.empty_like(x), passes.floats(samples, 2, channels)
        settings = (float(options.eps), float(options.momentum), int(options.track_variance))
        passes.merge("track_statistics", _measure(passes, x), statistics, *running, *settings)
        passes.run(
            "normalize", passes.streamed, x, residual, weight, bias, int(options.relu), y, statistics, 2, None
        )
        return y, statistics

    def online_backward(
        self,
        grad: Tensor,
        x: Tensor,
        y: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        statistics: Tensor,
        control: Control | None,
        options: OnlineOptions,
    ) -> Gradients:
        samples, _, channels = statistics.shape
        passes = PassesBySample(self.launch, self.planner, _channels(x, samples), x, grad, y)
        saved = _Saved(grad, x, y, weight, bias, int(options.relu), statistics, 2)
        out = _empty_gradients(passes, saved)
        partials = _sum_gradients(passes, saved, out.residual)
        corrections = None if control is None else passes.floats(samples, channels, CORRECTION)
        merged = (partials, weight, corrections, out.weight, out.bias)
        if control is None:
            passes.merge("merge_sums", *merged, 0, None)
        else:
            passes.merge("control_gradients", *merged, *control, float(options.momentum))
        _finish_backward(passes, saved, out, corrections)
        return out


class _Saved(NamedTuple):
    """The arguments that every backward pass over the activations begins with."""

    grad: Tensor
    x: Tensor
    y: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    activation: int
    statistics: Tensor
    statistics_rows: int


def _channels(x: Tensor, groups: int) -> Slices:
    """Each channel of each group of samples as a slice."""
    samples, channels, positions, channels_last = Geometry.of(x)
    if channels_last:
        return Slices(groups, samples // groups * positions, channels, 1)
    return Slices(groups, samples // groups, channels, positions)


def _update(running: Running | None, options: BatchNormOptions) -> tuple[Argument, ...]:
    """The fields of the kernels' `Running`."""
    if running is None:
        return None, None, None, None, 0.0, 0
    batches_before = running.batches.clone() if options.momentum is None else None
    return *running, batches_before, float(options.momentum or 0), options.running_correction


def _activation(options: BatchNormOptions) -> int:
    """As channel.cuh numbers them."""
    return 2 if options.silu else int(options.relu)


def _is_plain(options: BatchNormOptions, mask: Tensor | None) -> bool:
    """Whether the kernels that keep a channel on chip can compute it."""
    return options.groups == 1 and mask is None and not (options.silu or options.group_channels)


def _counts(passes: Passes, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.view(passes.slices.groups, -1).sum(1)


def _measure(passes: Passes, x: Tensor, mask: Tensor | None = None) -> Tensor:
    partials = passes.partials(MOMENTS)
    passes.run("measure", passes.streamed, x, partials, mask)
    return partials


def _empty_gradients(passes: Passes, saved: _Saved) -> Gradients:
    residual = None if saved.y is None else torch.empty_like(saved.x)
    channels = passes.slices.channels
    return Gradients(torch.empty_like(saved.x), residual, passes.floats(channels), passes.floats(channels))


def _sum_gradients(
    passes: Passes, saved: _Saved, residual_grad: Tensor | None, mask: Tensor | None = None
) -> Tensor:
    partials = passes.partials(GRADIENT_SUMS)
    passes.run("sum_gradients", passes.streamed, *saved, residual_grad, partials, mask)
    return partials


def _finish_backward(
    passes: Passes, saved: _Saved, out: Gradients, corrections: Tensor | None, mask: Tensor | None = None
) -> None:
    if out.residual is not None:
        # The first pass left the masked gradient there, so the second need not read y.
        saved = saved._replace(grad=out.residual, y=None, activation=0)
    passes.run("input_gradient", passes.streamed, *saved, out.x, None, corrections, mask)
