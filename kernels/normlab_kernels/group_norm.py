"""Drop-in replacements for PyTorch's group norm and instance norms, which normalize each sample alone."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from normlab_kernels import checks, functional, stock
from normlab_kernels.backend import BatchNormOptions, Running
from normlab_kernels.buffers import WideBuffers, widen_buffers
from normlab_kernels.geometry import in_stock_layout
from normlab_kernels.modes import FxLeaf, is_eager

Activation = Literal["relu", "silu"] | None
_ACTIVATIONS = (None, "relu", "silu")


class GroupNorm(FxLeaf, nn.GroupNorm):
    """PyTorch's arguments, and `activation`: "relu" or "silu" follows in the same kernel."""

    __constants__ = [*nn.GroupNorm.__constants__, "activation"]  # noqa: RUF012 (for TorchScript)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        checks.check_count("num_groups", num_groups)
        checks.check_count("num_channels", num_channels)
        checks.check_number("eps", eps)
        checks.check_choice("activation", activation, _ACTIVATIONS)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation

    def reset_parameters(self) -> None:
        _reset_affine(self)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` has the input's shape without the channels, and is true where the input is real."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._stock_forward(input, mask)
        return self._eager_forward(input, mask)

    def extra_repr(self) -> str:
        return super().extra_repr() + _activation_repr(self)

    def _eager_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if not is_eager(x):
            return self._stock_forward(x, mask)
        checks.check_input(x, None if self.weight is None else self.weight.numel())
        samples, channels = x.shape[:2]
        if channels % self.num_groups:
            raise ValueError(f"{self.num_groups} groups do not divide the channels of {tuple(x.shape)}")
        if mask is None and functional.prefers_stock_group_norm(x, self.activation):
            return self._stock_forward(x, mask)
        if x.is_cuda and functional.autocast_widens(x):
            x = x.float()
        options = _by_sample(self.eps, self.activation, samples, channels // self.num_groups)
        return _normalized(self, x, None, options, mask)

    def _stock_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        options = _by_sample(self.eps, self.activation, x.shape[0], x.shape[1] // self.num_groups)
        if mask is not None:
            return stock.batch_norm(x, None, self.weight, self.bias, None, options, mask)
        y = torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        return stock.activated(y, options)


class InstanceNormBase(FxLeaf, WideBuffers, _InstanceNorm):
    """PyTorch's arguments, and `activation`: "relu" or "silu" follows in the same kernel."""

    __constants__ = [*_InstanceNorm.__constants__, "activation"]  # noqa: RUF012 (for TorchScript)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        checks.check_count("num_features", num_features)
        checks.check_number("eps", eps)
        if momentum is not None:
            checks.check_number("momentum", momentum, high=1)
        checks.check_choice("activation", activation, _ACTIVATIONS)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation
        widen_buffers(self)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        _reset_affine(self)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` has the input's shape without the channels, and is true where the input is real."""
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        if input.dim() == self._get_no_batch_dim():  # type: ignore[no-untyped-call]
            return self._batched_forward(input[None], None if mask is None else mask[None])[0]
        return self._batched_forward(input, mask)

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + _activation_repr(self)  # type: ignore[no-untyped-call]

    def _batched_forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        options = _by_sample(self.eps, self.activation, x.shape[0], 1)
        mean, var = self.running_mean, self.running_var
        running: Running | None = None
        if mean is not None and var is not None:
            # With running values it is batch norm over ghost batches of one, which PyTorch does not count.
            running = Running(mean, var, torch.zeros([], dtype=torch.int64, device=x.device))
            learning = self.training or not self.track_running_stats
            momentum = 0.0 if self.momentum is None else float(self.momentum)
            groups = options.groups if learning else 1
            options = BatchNormOptions(
                options.eps, momentum, options.relu, learning, groups, 0, 1, False, options.silu, 0
            )
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._stock_forward(x, running, options, mask)
        return self._eager_forward(x, running, options, mask)

    def _eager_forward(
        self, x: Tensor, running: Running | None, options: BatchNormOptions, mask: Tensor | None
    ) -> Tensor:
        if not is_eager(x):
            return self._stock_forward(x, running, options, mask)
        return _normalized(self, x, running, options, mask)

    def _stock_forward(
        self, x: Tensor, running: Running | None, options: BatchNormOptions, mask: Tensor | None
    ) -> Tensor:
        if mask is not None or running is not None:
            return stock.batch_norm(x, None, self.weight, self.bias, running, options, mask)
        y = torch.instance_norm(x, self.weight, self.bias, None, None, True, 0.0, self.eps, True)
        return stock.activated(y, options)


class InstanceNorm1d(InstanceNormBase, nn.InstanceNorm1d):
    __doc__ = f"Instance norm over (N, C, L) or (C, L). {InstanceNormBase.__doc__}"


class InstanceNorm2d(InstanceNormBase, nn.InstanceNorm2d):
    __doc__ = f"Instance norm over (N, C, H, W) or (C, H, W). {InstanceNormBase.__doc__}"


class InstanceNorm3d(InstanceNormBase, nn.InstanceNorm3d):
    __doc__ = f"Instance norm over (N, C, D, H, W) or (C, D, H, W). {InstanceNormBase.__doc__}"


def _by_sample(eps: float, activation: str | None, samples: int, channels: int) -> BatchNormOptions:
    relu = activation is not None and activation == "relu"  # TorchScript compares no string with None
    silu = activation is not None and not relu
    return BatchNormOptions(float(eps), 0.0, relu, True, max(samples, 1), 0, 1, False, silu, channels)


def _normalized(
    layer: Any, x: Tensor, running: Running | None, options: BatchNormOptions, mask: Tensor | None
) -> Tensor:
    try:  # a tenth of the time that Module.__getattr__ takes
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:  # pruning or a parametrization has moved one
        weight, bias = layer.weight, layer.bias
    x, mask = in_stock_layout(x), None if mask is None else checks.checked_mask(mask, x)
    if running is None and checks.are_ready(x, (weight, bias), None):
        return functional.batch_norm(x, None, weight, bias, None, options, 1, mask)
    return functional.batch_norm_of_any_state(x, None, weight, bias, running, options, 1, mask)


def _reset_affine(layer: Any) -> None:
    # Before 2.13, PyTorch's own methods take the bias for granted.
    if layer.weight is not None:
        nn.init.ones_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _activation_repr(layer: nn.Module) -> str:
    return "" if layer.activation is None else f", activation={layer.activation!r}"
