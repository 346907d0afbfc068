"""Launches kernels over one activation."""

import torch
from torch import Tensor

from normlab_kernels.cuda import catalog, tiling
from normlab_kernels.cuda.launch import Argument, Launcher
from normlab_kernels.cuda.tiling import PACK_BYTES, Pack, Planner, Slices, Tiling

# Floats in the kernels' records.
MOMENTS = 4
GRADIENT_SUMS = 5
CORRECTION = 2
TOTALS = 4


class Passes:
    """Plans and launches for one way of slicing an activation."""

    def __init__(self, launch: Launcher, planner: Planner, slices: Slices, x: Tensor, *others: Tensor | None):
        """`others` are the further inputs that kernels read in packs. What torch allocates is aligned."""
        addresses = x.data_ptr()
        for tensor in others:
            if tensor is not None:
                addresses |= tensor.data_ptr()
        self.slices = slices
        self._launch = launch
        self._planner = planner
        self._x = x
        self._pack = Pack.widest(slices, x.element_size(), aligned=addresses % PACK_BYTES == 0)

    def on_chip(self, tensors: int) -> Tiling | None:
        return tiling.on_chip(self._planner, self.slices, self._pack, tensors)

    def unsplit(self, tensors: int) -> Tiling:
        return tiling.unsplit(self._planner, self.slices, self._pack, tensors)

    @property
    def streamed(self) -> Tiling:
        return tiling.streamed(self._planner, self.slices, self._pack)

    def floats(self, *shape: int) -> Tensor:
        return self._x.new_empty(shape, dtype=torch.float32)

    def partials(self, floats: int) -> Tensor:
        """Room for a record from each block that streams a slice."""
        return self.floats(self.slices.number, self.streamed.splits, floats)

    def run(self, name: str, plan: Tiling, *arguments: Argument, norm: str | None = None) -> None:
        """Launch a kernel that is written around `Tile`."""
        kernel = catalog.instantiation(name, self._x.dtype, self._pack.width, self.slices.interleaved, norm)
        self._launch(kernel, plan.grid, *self.slices, *arguments)

    def merge(self, name: str, partials: Tensor, *arguments: Argument, shared: int = 0) -> None:
        """Launch a kernel that merges each channel's `partials`, or those of `shared` neighbours."""
        groups, _, channels, _ = self.slices
        splits = self.streamed.splits
        teams = (groups * channels // shared, shared * splits) if shared else (channels, splits)
        grid = tiling.channel_teams(*teams)
        count = float(self.slices.size)
        self._launch(catalog.PER_CHANNEL[name], grid, groups, channels, splits, count, partials, *arguments)

    def per_channel(self, name: str, *arguments: Argument) -> None:
        """Launch a kernel with a thread for each channel."""
        channels = self.slices.channels
        self._launch(catalog.PER_CHANNEL[name], tiling.channel_teams(channels), channels, *arguments)


class PassesBySample(Passes):
    """For the online layer, which gives the same bits wherever its samples are cut into batches."""

    @property
    def streamed(self) -> Tiling:
        return tiling.streamed_by_group(self._planner, self.slices, self._pack)
