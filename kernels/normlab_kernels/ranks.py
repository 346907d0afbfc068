"""Batch statistics shared by ranks, with one collective in each direction and nothing read back to the host.

Ranks exchange count, mean and M2 in float64. Sums of squares would be simpler to reduce, but in float32
they lose the variance of data whose mean is a thousand times its spread.
"""

import time
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from normlab_kernels.autograd import Apply, needs_stock_operators, save, saved, wanted
from normlab_kernels.backend import Backend, BatchNormOptions, Running
from normlab_kernels.geometry import laid_out_like

# PyTorch 2.13 renamed it, and warns about the old name.
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)

# For each default group, this rank's subgroup of each size. All layers share them.
_subgroups: "WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]]" = WeakKeyDictionary()


class Stopwatch:
    """Adds up the time within its blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.monotonic() - self._started


waiting = Stopwatch()
"""This process's time in collectives. On a GPU they return at once, so it says nothing there."""


def statistics_group(size: int) -> "dist.ProcessGroup | None":
    """The ranks that this one shares statistics with, or None if it is alone.

    The first call for a size is itself collective, which holds when all ranks run the same model.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    world, everyone = dist.get_world_size(), dist.group.WORLD
    assert everyone is not None
    if size in (0, world):
        return everyone
    if size < 0 or world % size:
        raise ValueError(f"statistics_group_size {size} does not divide the {world} ranks")
    groups = _subgroups.setdefault(everyone, {})
    if size not in groups:
        groups[size] = dist.new_subgroups(size)[0]
    return groups[size]


class SharedBatchNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running | None,
        options: BatchNormOptions,
        backend: Backend,
        group: "dist.ProcessGroup",
        mask: Tensor | None,
    ) -> Tensor:
        own = backend.channel_moments(x, mask)
        moments = own.new_empty((group.size(), *own.shape))
        with waiting:
            _all_gather(moments.flatten(0, 1), own, group)
        residual = None if residual is None else laid_out_like(residual, x)
        y, statistics = backend.batch_norm_forward(x, residual, weight, bias, running, options, moments, mask)
        save(ctx, x, y if options.relu and residual is not None else None, weight, bias, statistics, mask)
        ctx.options, ctx.backend, ctx.group = options, backend, group
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_stock_operators(ctx, grad):
            raise RuntimeError("create_graph=True and batched gradients need statistics_group_size=1")
        x, y, weight, bias, statistics, mask = saved(ctx)
        grad = laid_out_like(grad, x)
        sums = ctx.backend.gradient_sums(grad, x, y, weight, bias, statistics, ctx.options, mask)
        # The parameters' gradients stay local: DistributedDataParallel averages them with all the others.
        grad_bias, grad_weight = (row.to(statistics.dtype, copy=True) for row in sums[1:])
        with waiting:
            dist.all_reduce(sums, group=ctx.group)
        gradients = ctx.backend.batch_norm_backward(
            grad, x, y, weight, bias, statistics, ctx.options, sums, mask
        )
        return *wanted(ctx, gradients._replace(weight=grad_weight, bias=grad_bias), grad, mask), *[None] * 5


shared_batch_norm: Apply = SharedBatchNormFunction.apply
