"""What float32 means on a GPU.

Since Ampere, a GPU can round the inputs of a float32 convolution or matrix product to TF32, which keeps 10 of
their 23 fraction bits. PyTorch does so for convolutions unless it is told not to.

It has two sets of settings for this: the older flags, and `fp32_precision`. Reading a flag raises while the
two disagree, as they do once a program has used only one. So both are set here, and both are put back.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.backends import cudnn

_backends: Any = torch.backends  # Its type hints lack most of these settings.
_CUDNN_OPERATORS = _backends.cudnn.conv, _backends.cudnn.rnn
_MATRIX_PRODUCTS = _backends.cuda.matmul, _backends.mkldnn.matmul


@contextmanager
def true_float32() -> Iterator[None]:
    """The setting of a whole job, so that whatever scores or probes a model computes as the CPU does."""
    with _convolutions(tf32=False), _precision("ieee", *_MATRIX_PRODUCTS), ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def training_precision(device: torch.device) -> AbstractContextManager[None]:
    """For a step's forward and backward pass: TF32 convolutions, as a plain PyTorch script has them."""
    return _convolutions(tf32=True) if device.type == "cuda" else nullcontext()


@contextmanager
def _convolutions(tf32: bool) -> Iterator[None]:
    with _precision("tf32", *_CUDNN_OPERATORS), ExitStack() as stack:
        stack.callback(setattr, cudnn, "allow_tf32", _tf32_flag_is_set())
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.allow_tf32, cudnn.benchmark = tf32, True
        for each in _CUDNN_OPERATORS:
            each.fp32_precision = "tf32" if tf32 else "ieee"
        yield


def _tf32_flag_is_set() -> bool:
    """While `fp32_precision` is "tf32", the flag either agrees or cannot be read."""
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return False


@contextmanager
def _precision(precision: str, *operators: Any) -> Iterator[None]:
    previous = [each.fp32_precision for each in operators]
    for each in operators:
        each.fp32_precision = precision
    try:
        yield
    finally:
        for each, value in zip(operators, previous, strict=True):
            each.fp32_precision = "none"  # One that followed a wider setting goes on following it.
            if each.fp32_precision != value:
                each.fp32_precision = value
