"""Cuts an activation into parts and strips, and runs the passes over channels on it."""

import functools
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from normlab_kernels.cpu import threads, tuning
from normlab_kernels.cpu.compiler import Pass, address_of
from normlab_kernels.cpu.jobs import packer
from normlab_kernels.cpu.simd import LANES
from normlab_kernels.cpu.strips import Job
from normlab_kernels.geometry import STACKED_NETWORKS, Geometry

_pack = packer(Job, " ".join(Job._fields))
_this_thread = threading.local()


class Plan(NamedTuple):
    tiling: tuple[int, int, bool, int, int, int, int, int, int]  # the leading fields of a `Job`
    dtype: torch.dtype
    channels: int
    parts: int
    values: int  # of one channel in one group
    size: int
    grain: int  # the channels that share a vector
    block: int  # the channels that stay in cache from pass to pass

    def run(self, job: Job, reduce: Pass | None, combine: Pass | None, apply: Pass | None) -> None:
        """`reduce` and `apply` work on any parts. `combine` needs all of a channel's, and is cheap."""
        # Planar channels are independent streams, and take one launch. Rows are better read whole.
        whole_rows = int(self.grain > 1 or self.channels < tuning.FEW_CHANNELS)
        cuts = (self.channels, self.block, self.grain, self.parts, self.parts, whole_rows, self.size)
        threads.run(_pack(*job), threads.Launch(*_addresses(reduce, combine, apply, self.dtype), *cuts))

    def combine(self, job: Job, combine: Pass) -> None:
        cuts = (self.channels, self.channels, 1, 1, 1, 0, 0)
        threads.run(_pack(*job), threads.Launch(*_addresses(None, combine, None, self.dtype), *cuts))


def plan_for(x: Tensor, groups: int, whole_groups: bool = False) -> Plan:
    """With `whole_groups`, a group is one part, which one thread walks in order."""
    return _plan(x.shape, x.is_contiguous(), x.dtype, groups, whole_groups, STACKED_NETWORKS.get())


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def scratch(doubles: int) -> int:
    """The address of this thread's own room, good until its next call. A new tensor costs a small pass."""
    room: tuple[int, int, Tensor] | None = getattr(_this_thread, "room", None)
    if room is None or room[0] < doubles:
        tensor = torch.empty(doubles, dtype=torch.float64, device="cpu")
        room = _this_thread.room = (doubles, tensor.data_ptr(), tensor)
    return room[1]


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size, is_contiguous: bool, dtype: torch.dtype, groups: int, whole_groups: bool, networks: int
) -> Plan:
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
        strip_units = max(tuning.PLANAR_STRIP_VALUES // max(positions, LANES), 1)
        ahead = channels * positions if pieces == 1 else tuning.PLANAR_PREFETCH_VALUES
        grain, block = 1, max(tuning.BLOCK_VALUES // (samples * positions), 1)
    splits = 1 if whole_groups else _clamp(splits, 1, tuning.MAX_SPLITS)
    tiling = (channels, positions, channels_last, groups, splits, units, strip_units, pieces, ahead)
    return Plan(tiling, dtype, channels, groups * splits, values, size, grain, block)


@functools.cache
def _addresses(
    reduce: Pass | None, combine: Pass | None, apply: Pass | None, dtype: torch.dtype
) -> threads.Passes:
    return (
        address_of(reduce, Job, dtype) if reduce else 0,
        # It reads no activations, so one compilation serves every dtype.
        address_of(combine, Job, torch.float32) if combine else 0,
        address_of(apply, Job, dtype) if apply else 0,
        0,
    )


def power_of_two_within(count: int) -> int:
    """The usual thread counts share that many parts evenly."""
    return 1 << max(count.bit_length() - 1, 0)


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
