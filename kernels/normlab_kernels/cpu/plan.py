"""Cuts an activation into parts and strips, and runs the passes over channels on it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from normlab_kernels.cpu import threads, tuning
from normlab_kernels.cpu.jobs import packed
from normlab_kernels.cpu.simd import LANES
from normlab_kernels.cpu.strips import Job
from normlab_kernels.cpu.threads import Launch
from normlab_kernels.cpu.variants import Pass, address_of
from normlab_kernels.geometry import STACKED_NETWORKS, Geometry


class Plan(NamedTuple):
    tiling: tuple[int, int, bool, int, int, int, int, int, int]  # the leading fields of a `Job`
    dtype: torch.dtype
    channels: int
    parts: int
    values: int  # of one channel in one group
    streams: bool
    cuts: Launch  # without its passes

    def launch(
        self,
        job: Job,
        reduce: Pass | None,
        combine: Pass | None,
        apply: Pass | None,
        finish: Pass | None = None,
    ) -> Launch:
        """`reduce` and `apply` work on any parts. `combine` needs all of a group's, and is cheap."""
        # The other two read no activations, so one compilation serves every dtype.
        dtypes = (self.dtype, torch.float32, self.dtype, torch.float32)
        passes = zip((reduce, combine, apply, finish), dtypes, strict=True)
        addresses = [address_of(each, job, dtype) if each else 0 for each, dtype in passes]
        return Launch._make([*addresses, *self.cuts[len(addresses) :]])

    def run(self, job: Job, reduce: Pass | None, combine: Pass | None, apply: Pass | None) -> None:
        threads.run(packed(job), _launch(self, tuple(map(bool, job)), reduce, combine, apply))

    def combine(self, job: Job, combine: Pass) -> None:
        threads.run(packed(job), self.launch(job, None, combine, None)._replace(values=0))


@functools.lru_cache(maxsize=1024)
def _launch(plan: Plan, flags: tuple[bool, ...], *passes: Pass | None) -> Launch:
    return plan.launch(Job._make(flags), *passes)


# All that a plan follows from, beside the options: the shape, whether it is contiguous, the dtype, whether
# there is a mask, and the networks in the stack.
Layout = tuple[torch.Size, bool, torch.dtype, bool, int]


def layout_of(x: Tensor, mask: Tensor | None = None) -> Layout:
    return x.shape, x.is_contiguous(), x.dtype, mask is not None, STACKED_NETWORKS.get()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(maxsize=1024)
def plan_for(layout: Layout, groups: int, group_channels: int = 0, whole_groups: bool = False) -> Plan:
    """With `whole_groups`, a group is one part, which one thread walks in order."""
    shape, is_contiguous, dtype, masked, networks = layout
    samples, channels, positions, channels_last = Geometry.of_shape(shape, is_contiguous)
    values, size = samples // groups * positions, samples * channels * positions
    own = channels // networks  # These alone decide the order of sums.
    if channels_last:
        units, pieces = values, 1
        splits = power_of_two_within(min(values // tuning.PART_ROWS, values * own // tuning.PART_VALUES))
        strip_values, least_rows = (
            tuning.CACHED_STRIP if size // networks <= tuning.CACHED_VALUES else tuning.STREAMED_STRIP
        )
        strip_units = _clamp(strip_values // own, least_rows, tuning.MAX_STRIP_ROWS)
        ahead, grain, block = strip_units * channels, LANES, channels
    else:
        units = samples // groups
        splits = units if own < tuning.FEW_CHANNELS else 1
        pieces = -(-positions // tuning.PLANAR_STRIP_VALUES)
        strip_units = 1 if masked else max(tuning.PLANAR_STRIP_VALUES // max(positions, LANES), 1)
        ahead = channels * positions if pieces == 1 else tuning.PLANAR_PREFETCH_VALUES
        grain, block = 1, max(tuning.BLOCK_VALUES // (samples * positions), 1)
    splits = 1 if whole_groups else _clamp(splits, 1, tuning.MAX_SPLITS)
    # Planar channels are independent streams, and take one launch. Rows are better read whole.
    span, whole_rows = groups * splits, channels_last or channels < tuning.FEW_CHANNELS
    if group_channels:
        # Samples are independent too, so a tile is a few of them, or a few neighbouring planes of one.
        grain = channels if channels_last else group_channels
        block = max(tuning.BLOCK_VALUES // (grain * positions), 1) * grain
        span, whole_rows = splits * max(tuning.BLOCK_VALUES // (2 * channels * positions), 1), False
        ahead = ahead if channels_last else tuning.PLANAR_PREFETCH_VALUES
    tiling = (channels, positions, channels_last, groups, splits, units, strip_units, pieces, ahead)
    cuts = Launch(0, 0, 0, 0, channels, block, grain, groups * splits, span, int(whole_rows), size)
    streams = suits_streaming(size, channels if channels_last else positions, dtype)
    streams &= not channels_last or channels <= tuning.STREAMED_RESULT_CHANNELS
    return Plan(tiling, dtype, channels, groups * splits, values, streams, cuts)


def suits_streaming(size: int, run: int, dtype: torch.dtype) -> bool:
    """Whether to store a result past the caches. Its runs of neighbours must be whole cache lines."""
    return size >= tuning.STREAMED_RESULT_VALUES and run % LANES == 0 and dtype is torch.float32


def power_of_two_within(count: int) -> int:
    """The usual thread counts share that many parts evenly."""
    return 1 << max(count.bit_length() - 1, 0)


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
