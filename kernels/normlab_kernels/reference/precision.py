"""The dtypes that the reference computes and answers in."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """In float64, where the device has it."""
    return x.to(torch.float32 if x.device.type == "mps" else torch.float64)


def statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def stored_like(values: Tensor, x: Tensor) -> Tensor:
    """In the dtype and layout of `x`."""
    return torch.empty_like(x).copy_(values)
