"""Drop-in replacements for PyTorch's layer norm and RMS norm, which normalize the last dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from normlab_kernels import checks, functional
from normlab_kernels.backend import RowNormOptions
from normlab_kernels.modes import FxLeaf, is_eager


class LayerNorm(FxLeaf, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and its state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return self._normalize(input, None)[0]

    def add_and_norm(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """norm(x + residual) and x + residual, from one kernel. Like any method, it runs no hooks."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            stream = x + residual
            return self.forward(stream), stream
        return _add_and_norm(self, x, residual)

    def _normalize(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        try:  # a tenth of the time that Module.__getattr__ takes
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # pruning or a parametrization has moved one
            weight, bias = self.weight, self.bias
        shape = self.normalized_shape
        options = RowNormOptions(math.prod(shape), self.eps, True, False)
        return functional.row_norm(x, residual, weight, bias, shape, options)


class RMSNorm(FxLeaf, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and its state dict."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return torch.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        return self._normalize(x, None)[0]

    def add_and_norm(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """norm(x + residual) and x + residual, from one kernel. Like any method, it runs no hooks."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            stream = x + residual
            return self.forward(stream), stream
        return _add_and_norm(self, x, residual)

    def _normalize(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        try:
            weight = self._parameters["weight"]
        except KeyError:
            weight = self.weight
        shape, eps = self.normalized_shape, self.eps
        if eps is None:  # as in PyTorch: that of the dtype which the arithmetic is in
            eps = 2.0**-52 if x.dtype is torch.float64 else 2.0**-23
        options = RowNormOptions(math.prod(shape), eps, False, False)
        return functional.row_norm(x, residual, weight, None, shape, options)


def _add_and_norm(layer: LayerNorm | RMSNorm, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(x, fx.Proxy):  # torch.fx records a module's calls, and not its other methods
        stream = x + residual
        return layer(stream), stream
    return layer._normalize(x, residual)


class SampleRMSNorm(FxLeaf):
    """RMS norm over the whole of each sample of (N, C, ...), with a weight for each channel."""

    def __init__(self, num_features: int, eps: float, affine: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(num_features)) if affine else None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` has the input's shape without the channels, and is true where the input is real."""
        weight = None if self.weight is None else self.weight.view(-1, *[1] * (x.dim() - 2))
        if mask is not None:
            return self._masked(x, weight, mask)
        if not is_eager(x):
            y = torch.rms_norm(x, x.shape[1:], eps=self.eps)
            return y if weight is None else y * weight.to(y.dtype)
        # A sample is a row in either layout, as long as the weight is spread out in the same order.
        channels = 1 if x.is_contiguous() else -1
        rows = x.movedim(1, channels)
        if weight is not None:
            weight = weight.expand(1, *x.shape[1:]).movedim(1, channels)[0]
        options = RowNormOptions(math.prod(x.shape[1:]), self.eps, False, False)
        return functional.row_norm(rows, None, weight, None, rows.shape[1:], options)[0].movedim(channels, 1)

    def _masked(self, x: Tensor, weight: Tensor | None, mask: Tensor) -> Tensor:
        real = (checks.checked_mask(mask, x) if is_eager(x) else mask).bool().unsqueeze(1)
        values = torch.where(real, x, 0).to(torch.promote_types(x.dtype, torch.float32))
        sample = list(range(1, x.dim()))
        count = real.sum(sample, keepdim=True).clamp(min=1) * x.shape[1]
        y = values * (values.square().sum(sample, keepdim=True) / count + self.eps).rsqrt()
        return torch.where(real, y if weight is None else y * weight, 0).to(x.dtype)


class DynamicTanh(FxLeaf):
    """weight·tanh(alpha·x) + bias, which stands in for a norm and takes no statistics (Zhu et al., 2025).

    alpha: where the one learned scale starts.
    channels_first: the weight's dimensions follow the batch's, as in (N, C, H, W). Otherwise they are last.
    """

    __constants__ = ["normalized_shape", "channels_first"]  # noqa: RUF012 (for TorchScript)

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        alpha: float = 0.5,
        *,
        channels_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        for extent in shape or (0,):
            checks.check_count("each entry of normalized_shape", extent)
        checks.check_number("alpha", alpha)
        super().__init__()
        self.normalized_shape = shape
        self.initial_alpha = alpha
        self.channels_first = channels_first
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.initial_alpha)
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        shape = list(self.normalized_shape)
        first = 1 if self.channels_first else x.dim() - len(shape)
        if first < 0 or list(x.shape[first : first + len(shape)]) != shape:
            where = "after the first" if self.channels_first else "last"
            raise ValueError(f"expected the dimensions {shape} {where}, got an input of {list(x.shape)}")
        shape += [1] * (x.dim() - first - len(shape))
        y = torch.addcmul(self.bias.view(shape), torch.tanh(x * self.alpha), self.weight.view(shape))
        return y.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, alpha={self.initial_alpha}, channels_first={self.channels_first}"
