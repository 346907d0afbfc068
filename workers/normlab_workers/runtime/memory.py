"""Keeps memory mapped while a run trains, and gives it back afterwards."""

import ctypes
import gc
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_pages() -> None:
    """By default malloc unmaps each large activation, and the next step faults it in page by page."""
    if _glibc is not None:
        _glibc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        _glibc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if _glibc is not None:
        _glibc.malloc_trim(0)
