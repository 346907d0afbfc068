"""Room for results, and for the sums that pass from one pass to the next."""

import ctypes
import mmap
import sys
import threading

import torch
from torch import Tensor

from normlab_kernels.cpu import tuning

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_this_thread = threading.local()


def result_like(x: Tensor) -> Tensor:
    result = torch.empty_like(x)
    if result.nbytes >= tuning.HUGE_PAGE_BYTES and _libc is not None:
        # Large blocks often come fresh from the system, and faulting in small pages takes longer than a pass.
        start = ctypes.c_void_p(result.data_ptr() & -mmap.PAGESIZE)
        _libc.madvise(start, ctypes.c_size_t(result.nbytes), mmap.MADV_HUGEPAGE)
    return result


def scratch(doubles: int) -> int:
    """The address of this thread's own room, good until its next call. A new tensor costs a small pass."""
    room: tuple[int, int, Tensor] | None = getattr(_this_thread, "room", None)
    if room is None or room[0] < doubles:
        tensor = torch.empty(doubles, dtype=torch.float64, device="cpu")
        room = _this_thread.room = (doubles, tensor.data_ptr(), tensor)
    return room[1]
