"""Layer norm and RMS norm in stock operators."""

import torch
from torch import Tensor

from normlab_kernels.backend import RowNormOptions
from normlab_kernels.reference.precision import statistics_dtype, widened


def row_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, options: RowNormOptions
) -> tuple[Tensor, Tensor, Tensor]:
    stream = x if residual is None else torch.add(x, residual, out=torch.empty_like(x))
    values = widened(_rows(stream, options))
    mean = values.mean(1) if options.centred else values.new_zeros(len(values))
    r = ((values - mean[:, None]).square().mean(1) + options.eps).rsqrt()
    y = (values - mean[:, None]) * r[:, None]
    if options.rounds_before_weight:
        y = widened(y.to(x.dtype))
    if weight is not None:
        y = y * weight.flatten()
    if bias is not None:
        y = y + bias.flatten()
    rounded = mean.to(statistics_dtype(x))
    return _restored(y, x, options), stream, torch.stack([rounded, r, mean - rounded]).to(rounded.dtype)


def row_norm_backward(
    grad: Tensor,
    stream_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: RowNormOptions,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    mean, r, remainder = statistics[..., None]
    g, h = widened(_rows(grad, options)), (widened(_rows(x, options)) - mean - remainder) * r
    q = g if weight is None else g * weight.flatten()
    dx = q - h * (q * h).mean(1, keepdim=True)
    dx = (dx - q.mean(1, keepdim=True) if options.centred else dx) * r
    if stream_grad is not None:
        dx = dx + _rows(stream_grad, options)
    return (
        _restored(dx, x, options),
        None if weight is None else (g * h).sum(0).to(weight.dtype).view_as(weight),
        None if bias is None else g.sum(0).to(bias.dtype).view_as(bias),
    )


def _rows(tensor: Tensor, options: RowNormOptions) -> Tensor:
    """In the order of memory."""
    return tensor.as_strided((tensor.numel() // options.length, options.length), (options.length, 1))


def _restored(rows: Tensor, x: Tensor, options: RowNormOptions) -> Tensor:
    result = torch.empty_like(x)
    _rows(result, options).copy_(rows)
    return result
