"""Which back end serves a tensor."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from normlab_kernels import reference
from normlab_kernels.backend import Backend

_CPU = torch.device("cpu")
_chosen: Backend | None = None


@contextmanager
def use_backend(backend: Literal["auto", "reference"] | Backend) -> Iterator[None]:
    """Run the layers on one back end, in every thread of the process.

    A backward pass runs where its forward pass did, even after the block has ended. Float64 and empty
    tensors always go to the reference.
    """
    global _chosen
    if isinstance(backend, str) and backend not in ("auto", "reference"):
        raise ValueError(f"backend must be 'auto', 'reference' or a back-end object, not {backend!r}")
    previous = _chosen
    _chosen = {"auto": None, "reference": reference}[backend] if isinstance(backend, str) else backend
    try:
        yield
    finally:
        _chosen = previous


def backend_name(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> str:
    """The back end that serves such tensors now: `cpu`, `cuda` or `reference`."""
    return (reference if dtype is torch.float64 else _chosen or _kernels(torch.device(device))).name


def threading_layer() -> str:
    """Numba's threading layer. Only `omp` shares PyTorch's threads, and it needs the system's libgomp."""
    from normlab_kernels.cpu import threads

    return threads.layer()


def is_chosen() -> bool:
    """Whether `use_backend` has named one."""
    return _chosen is not None


def backend_for(x: Tensor) -> Backend:
    if x.dtype is torch.float64 or not x.numel():
        return reference
    return _chosen or _kernels(_CPU if x.is_cpu else x.device)


@functools.cache
def _kernels(device: torch.device) -> Backend:
    # Imported on first use: neither Numba nor NVRTC loads for those who never need it.
    backend: Backend = reference
    if device.type == "cpu":
        backend = importlib.import_module("normlab_kernels.cpu")
    elif device.type == "cuda":
        backend = importlib.import_module("normlab_kernels.cuda").backend_for(device)
    return backend
