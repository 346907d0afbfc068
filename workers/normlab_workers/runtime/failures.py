"""What went wrong, in words that a user can act on."""

import errno
import os

import torch

from normlab.errors import DISK_FULL
from normlab_workers.protocol import Failed

OUT_OF_MEMORY_ADVICE = "Lower training.batch_size, or use a smaller network."


class Diverged(Exception):
    def __init__(self, step: int, message: str) -> None:
        super().__init__(message)
        self.step = step
        """The first step whose loss is not finite, or would not be."""


class CannotTrain(Exception):
    """This worker cannot do what the run asks. The message says why, and needs no traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator and oneDNN raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator", "std::bad_alloc", os.strerror(errno.ENOMEM))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs)


def is_disk_full(error: BaseException) -> bool:
    # By its text, because safetensors raises an error of its own, which has no errno.
    return any(os.strerror(code) in str(error) for code in DISK_FULL)


def describe_failure(error: Exception, log: str = "log") -> Failed:
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, CannotTrain):
        return Failed(code="internal", message=summary)
    if is_out_of_memory(error):
        return Failed(code="out_of_memory", message=f"The run ran out of memory. {OUT_OF_MEMORY_ADVICE}")
    if isinstance(error, torch.AcceleratorError):
        advice = "To rule out normlab's kernels, start the worker with NORMLAB_WORKER_BACKEND=reference."
        return Failed(code="internal", message=f"{summary.rstrip('.')}. {advice}")
    if is_disk_full(error):
        return Failed(code="internal", message="The worker's disk is full. Free some space, and try again.")
    return Failed(code="internal", message=f"{type(error).__name__}: {summary} (the {log} has the traceback)")
