"""Batch norm that needs no batch."""

from typing import Literal

import torch
from torch import Tensor, nn

from normlab_kernels import checks, functional
from normlab_kernels.backend import BatchNormOptions, Control, OnlineOptions
from normlab_kernels.buffers import WideBuffers
from normlab_kernels.modes import FxLeaf


class OnlineBatchNorm(FxLeaf, WideBuffers):
    """Normalizes (N, C, ...) one sample at a time with the running statistics, so it trains at batch size 1.

    activation: "relu" gives relu(norm(x) + residual) in one kernel.
    track_variance: False lets the variance decay whatever the data, as flutter_ml's layer does.
    control: correct the gradient with the control process of Online Normalization (Chiley et al., 2019).
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    control_scale: Tensor
    control_shift: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.01,
        *,
        activation: Literal["relu"] | None = None,
        track_variance: bool = True,
        control: bool = True,
    ) -> None:
        checks.check_count("num_features", num_features)
        checks.check_number("eps", eps)
        checks.check_number("momentum", momentum, high=1)
        checks.check_choice("activation", activation, (None, "relu"))
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.activation = activation
        self.track_variance = track_variance
        self.control = control
        self.weight = nn.Parameter(torch.empty(num_features))
        self.bias = nn.Parameter(torch.empty(num_features))
        for name in ("running_mean", "running_var", "control_scale", "control_shift"):
            self.register_buffer(name, torch.empty(num_features, dtype=_buffer_dtype()))
        self.register_buffer("num_batches_tracked", torch.tensor(0))
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        for buffer in (self.running_mean, self.control_scale, self.control_shift, self.num_batches_tracked):
            buffer.zero_()
        self.running_var.fill_(1)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        checks.check_input(x, self.num_features)
        if residual is not None:
            x, residual = checks.promoted(x, residual)
        weight = checks.checked_parameter("weight", self.weight, x)
        bias = checks.checked_parameter("bias", self.bias, x)
        running = checks.checked_running(self.running_mean, self.running_var, self.num_batches_tracked, x)
        relu = self.activation == "relu"
        if not self.training:
            stored = BatchNormOptions(self.eps, self.momentum, relu, batch_statistics=False)
            return functional.batch_norm(x, residual, weight, bias, running, stored)
        options = OnlineOptions(self.eps, self.momentum, relu, self.track_variance)
        return functional.online_batch_norm(x, residual, weight, bias, running, self._control(x), options)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, activation={self.activation!r}, "
            f"track_variance={self.track_variance}, control={self.control}"
        )

    def _control(self, x: Tensor) -> Control | None:
        if not self.control:
            return None
        return Control(
            checks.checked_buffer("control_scale", self.control_scale, x),
            checks.checked_buffer("control_shift", self.control_shift, x),
        )


def _buffer_dtype() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)
