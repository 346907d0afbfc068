"""What float32 means on a GPU.

Since Ampere, a GPU can round the inputs of a float32 convolution or matrix product to TF32, which keeps 10 of
their 23 fraction bits. PyTorch does so for convolutions unless it is told not to.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


@contextmanager
def true_float32() -> Iterator[None]:
    """The setting of a whole job, so that whatever scores or probes a model computes as the CPU does."""
    previous = torch.get_float32_matmul_precision()  # NVIDIA's containers lower it through the environment.
    torch.set_float32_matmul_precision("highest")
    try:
        with _cudnn(allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(previous)


def training_precision(device: torch.device) -> AbstractContextManager[None]:
    """For a step's forward and backward pass: TF32 convolutions, as a plain PyTorch script has them."""
    return _cudnn(allow_tf32=True) if device.type == "cuda" else nullcontext()


def _cudnn(allow_tf32: bool) -> AbstractContextManager[None]:
    # `flags` resets whatever it is not given.
    flags: AbstractContextManager[None] = torch.backends.cudnn.flags(
        enabled=True, benchmark=True, allow_tf32=allow_tf32
    )
    return flags
