"""The two dense layouts that kernels read, and how any tensor gets into one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

STACKED_NETWORKS = ContextVar("STACKED_NETWORKS", default=1)


@contextmanager
def summing_as_stack(networks: int) -> Iterator[None]:
    """The channels are those of so many networks, and the CPU sums each as its own network would."""
    token = STACKED_NETWORKS.set(networks)
    try:
        yield
    finally:
        STACKED_NETWORKS.reset(token)


class Geometry(NamedTuple):
    """A dense activation in memory: N×S×C if `channels_last`, else N×C×S. S = 1 counts as channels-last."""

    samples: int
    channels: int
    positions: int
    channels_last: bool

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls.of_shape(x.shape, x.is_contiguous())

    @classmethod
    def of_shape(cls, shape: torch.Size, is_contiguous: bool) -> Self:
        samples, channels, *spatial = shape
        positions = math.prod(spatial)
        return cls(samples, channels, positions, positions == 1 or not is_contiguous)


class Vectors(NamedTuple):
    """A dense activation in memory as outer×length×inner, where vectors run along `length`."""

    outer: int
    length: int
    inner: int

    @classmethod
    def of(cls, x: Tensor, whole_sample: bool) -> Self:
        samples, channels, positions, channels_last = Geometry.of(x)
        if whole_sample:
            return cls(samples, channels * positions, 1)
        if channels_last:
            return cls(samples * positions, channels, 1)
        return cls(samples, channels, positions)


def dense(x: Tensor) -> Tensor:
    """`x` itself if it is in one of the two layouts, else a copy in the nearer one."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    if x.stride(1) == 1:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.contiguous()


def dense_rows(x: Tensor) -> Tensor:
    """`x` with its rows one after another in memory, in the order that they have there now."""
    if x.stride(-1) != 1:
        return x.contiguous()
    like = torch.empty_like(x, device="meta")
    if like.stride() == x.stride():
        return x
    return x.clone() if like.stride(-1) == 1 else x.contiguous()


def in_stock_layout(x: Tensor) -> Tensor:
    """`x` with the strides that PyTorch's batch norm gives its output, on which a later `view` relies."""
    if x.is_contiguous():
        # One channel or one position leaves room for channels-last strides, which a convolution would adopt.
        strides = x.stride()
        ambiguous = strides[1] == 1 and len(strides) > 2 and (strides[0] != x.shape[1] or strides[-1] != 1)
        return x.view(-1).view(x.shape) if ambiguous else x
    if x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x.contiguous(memory_format=suggest_memory_format(x))


def laid_out_like(tensor: Tensor, x: Tensor) -> Tensor:
    """`tensor` in the layout of the dense `x`, which has its shape and dtype."""
    if torch.compiler.is_dynamo_compiling():
        return tensor  # strides are not final yet; the custom operators call this again
    same_layout = tensor.stride() == x.stride() or (tensor.is_contiguous() and x.is_contiguous())
    # Autograd stands for some zero gradients by a tensor with no memory behind it.
    if same_layout and not tensor._is_zerotensor():
        return tensor
    return torch.empty_like(x).copy_(tensor)


def pooled_like(x: Tensor) -> Tensor:
    """Room for channels-last images after a 2×2 pool."""
    samples, channels, height, width = x.shape
    shape = (samples, channels, height // 2, width // 2)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
