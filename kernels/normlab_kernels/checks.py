"""Validation. Kernels take bare addresses, so nothing reaches them that has not passed through here."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from normlab_kernels.backend import Running

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_KERNEL_DTYPES, torch.float64)


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], not {value!r}")


def is_positive(value: object) -> bool:
    return isinstance(value, Real) and float(value) > 0


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_input(x: Tensor, channels: int | None = None) -> None:
    if x.dtype not in _DTYPES:
        raise ValueError(f"expected a float32, bfloat16, float16 or float64 input, got {x.dtype}")
    if x.dim() < 2:
        raise ValueError(f"expected an input of shape (samples, channels, ...), got {tuple(x.shape)}")
    if channels is not None and x.shape[1] != channels:
        raise ValueError(f"expected {channels} channels, got {x.shape[1]} in an input of {tuple(x.shape)}")


def promoted(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the dtype of their sum; under autocast they often differ."""
    if residual.shape != x.shape:
        raise ValueError(f"the residual has shape {tuple(residual.shape)}, and the input {tuple(x.shape)}")
    check_device("the residual", residual, x)
    if residual.dtype == x.dtype:
        return x, residual
    check_input(residual)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    return x.to(dtype), residual.to(dtype)


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, and the input on {x.device}")


def are_ready(x: Tensor, vectors: tuple[Tensor | None, ...], batches: Tensor | None) -> bool:
    """Whether a kernel can take these as they are. The usual case, which this tells in one quick call."""
    channels, device = x.shape[1], None if x.is_cpu else x.device  # `device` builds an object at each use
    for vector in vectors:
        if vector is not None and not (
            vector.dtype is torch.float32
            and vector.stride() == (1,)
            and vector.numel() == channels
            and (vector.is_cpu if device is None else vector.device == device)
        ):
            return False
    counts = batches is None or (
        batches.dtype is torch.int64
        and batches.numel() == 1
        and (batches.is_cpu if device is None else batches.device == device)
    )
    return counts and x.dtype in _KERNEL_DTYPES


def checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    """As the back ends take it."""
    if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.is_complex():
        given = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"mask must be a tensor of booleans or integers, true where the input is real, not {given}"
        )
    if mask.shape != (shape := (x.shape[0], *x.shape[2:])):
        raise ValueError(f"an input of {tuple(x.shape)} needs a mask of {shape}, not {tuple(mask.shape)}")
    check_device("the mask", mask, x)
    return mask.bool().to(torch.float32).contiguous()


def check_rows(x: Tensor, shape: tuple[int, ...]) -> None:
    if x.dtype not in _DTYPES:
        raise ValueError(f"expected a float32, bfloat16, float16 or float64 input, got {x.dtype}")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"expected an input whose last dimensions are {shape}, got {tuple(x.shape)}")


def checked_columns(name: str, parameter: Tensor, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """A value for each column of the rows, as the back ends take it."""
    if parameter.shape != shape:
        raise ValueError(f"{name} has shape {tuple(parameter.shape)}, and normalized_shape is {shape}")
    if not (parameter.is_cpu and x.is_cpu):
        check_device(name, parameter, x)
    return as_vector(parameter, x)


def checked_parameter(name: str, parameter: Tensor, x: Tensor) -> Tensor:
    """A value for each channel, as the back ends take it."""
    _check_channels(name, parameter, x)
    return as_vector(parameter, x)


def as_vector(parameter: Tensor, x: Tensor) -> Tensor:
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    return (parameter if parameter.dtype is dtype else parameter.to(dtype)).contiguous()


def checked_buffer(name: str, buffer: Tensor, x: Tensor) -> Tensor:
    """A buffer is written in place, so it cannot be converted as a parameter is."""
    _check_channels(name, buffer, x)
    if not (buffer.dtype is torch.float32 or x.dtype is torch.float64) or not buffer.is_contiguous():
        raise ValueError(f"{name} ({buffer.dtype}) must be contiguous float32 for a {x.dtype} input")
    return buffer


def checked_running(mean: Tensor, var: Tensor, batches: Tensor | None, x: Tensor) -> Running:
    if batches is None or batches.dtype is not torch.int64 or batches.numel() != 1:
        raise ValueError("num_batches_tracked must be a tensor of one int64")
    check_device("num_batches_tracked", batches, x)
    return Running(checked_buffer("running_mean", mean, x), checked_buffer("running_var", var, x), batches)


def _check_channels(name: str, vector: Tensor, x: Tensor) -> None:
    if vector.shape != (x.shape[1],):
        raise ValueError(
            f"expected {vector.numel()} channels, got {x.shape[1]} in an input of {tuple(x.shape)}: "
            f"{name} has shape {tuple(vector.shape)}"
        )
    if vector.device != x.device:
        raise ValueError(f"{name} is on {vector.device}, and the input on {x.device}")
