"""Drop-in replacements for PyTorch's batch norms."""

from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from normlab_kernels import checks, functional
from normlab_kernels.backend import BatchNormOptions, Running
from normlab_kernels.buffers import WideBuffers, is_half

# What is taken from n in the variance that normalizes, and in the one that is stored.
_CORRECTIONS = {"running": (0, 1), "both": (1, 1), "none": (0, 0)}

_ADDED_DEFAULTS = {
    "activation": None,
    "bessel": "running",
    "initial_variance": 1.0,
    "statistics_group_size": 1,
    "ghost_batch_size": None,
    "frozen": False,
    "max_pool": False,
}


class _FusedBatchNorm(WideBuffers, _BatchNorm):
    """PyTorch's arguments, and these:

    activation: "relu" gives relu(norm(x) + residual) in one kernel.
    bessel: which variances divide by n − 1: the "running" one, "both", or "none".
    initial_variance: where the running variance starts.
    statistics_group_size: ranks that share their statistics: 1 is local, 0 is all, k is each run of k.
    ghost_batch_size: each run of this many samples is normalized on its own.
    frozen: normalize with the running values in training too, and leave them as they are.
    max_pool: follow with a 2×2 max pool of stride 2, in the same kernel where there is one.
    """

    _input_dims: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Literal["relu"] | None = None,
        bessel: Literal["running", "both", "none"] = "running",
        initial_variance: float = 1.0,
        statistics_group_size: int = 1,
        ghost_batch_size: int | None = None,
        frozen: bool = False,
        max_pool: bool = False,
    ) -> None:
        checks.check_count("num_features", num_features)
        checks.check_number("eps", eps)
        if momentum is not None:
            checks.check_number("momentum", momentum, high=1)
        checks.check_choice("activation", activation, (None, "relu"))
        checks.check_choice("bessel", bessel, tuple(_CORRECTIONS))
        checks.check_number("initial_variance", initial_variance)
        checks.check_count("statistics_group_size", statistics_group_size, minimum=0)
        if ghost_batch_size is not None:
            checks.check_count("ghost_batch_size", ghost_batch_size)
            if statistics_group_size != 1:
                raise ValueError("ghost_batch_size needs statistics_group_size=1: a ghost batch is local")
        if frozen and not track_running_stats:
            raise ValueError("frozen needs track_running_stats=True: it normalizes with the running values")
        if max_pool and 4 not in self._input_dims:
            raise ValueError("max_pool needs images: use BatchNorm2d")

        # The base class resets the running values, which reads this.
        self.initial_variance = initial_variance
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation
        self.bessel = bessel
        self.statistics_group_size = statistics_group_size
        self.ghost_batch_size = ghost_batch_size
        self.frozen = frozen
        self.max_pool = max_pool
        if self.running_mean is not None and self.running_var is not None and is_half(self.running_mean):
            self.running_mean, self.running_var = self.running_mean.float(), self.running_var.float()
            self._start_running_stats()

    def reset_running_stats(self) -> None:
        # `update_bn` resets each layer and then trains it, and a frozen one would never refill.
        if not self.frozen:
            self._start_running_stats()

    def reset_parameters(self) -> None:
        # Before 2.13, PyTorch's own method takes the bias for granted.
        self._start_running_stats()
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(x)
        checks.check_input(x, self.num_features)
        if self.max_pool and (x.dim() != 4 or x.shape[2] < 2 or x.shape[3] < 2):
            raise ValueError(f"max_pool needs images of at least 2×2, got an input of {tuple(x.shape)}")
        if residual is not None:
            x, residual = checks.promoted(x, residual)
        weight, bias = self._parameter("weight"), self._parameter("bias")
        learning = self.training and not self.frozen
        running = self._running(x) if self.track_running_stats or not learning else None
        options = BatchNormOptions(
            self.eps,
            self.momentum,
            self.activation == "relu",
            learning or running is None,
            self._ghost_batches(x) if learning else 1,
            *_CORRECTIONS[self.bessel],
            self.max_pool,
        )
        return functional.batch_norm(
            x,
            residual,
            None if weight is None else checks.checked_parameter("weight", weight, x),
            None if bias is None else checks.checked_parameter("bias", bias, x),
            running,
            options,
            self.statistics_group_size if learning else 1,
        )

    def extra_repr(self) -> str:
        settings = {name: getattr(self, name) for name in _ADDED_DEFAULTS}
        changed = [f"{name}={value!r}" for name, value in settings.items() if value != _ADDED_DEFAULTS[name]]
        return ", ".join([super().extra_repr(), *changed])  # type: ignore[no-untyped-call]

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() not in self._input_dims:
            expected = " or ".join(f"{dims}D" for dims in self._input_dims)
            raise ValueError(f"expected {expected} input (got {input.dim()}D input)")

    def _start_running_stats(self) -> None:
        super().reset_running_stats()
        if self.track_running_stats and self.running_var is not None:
            self.running_var.fill_(self.initial_variance)

    def _parameter(self, name: str) -> Tensor | None:
        # Module.__getattr__ is slow, and needed only where pruning or a parametrization has moved it.
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def _running(self, x: Tensor) -> Running | None:
        buffers = self._buffers  # a tenth of the time that Module.__getattr__ takes
        mean, var = buffers["running_mean"], buffers["running_var"]
        if mean is None or var is None:
            return None
        return checks.checked_running(mean, var, buffers["num_batches_tracked"], x)

    def _ghost_batches(self, x: Tensor) -> int:
        size = self.ghost_batch_size
        if size is None:
            return 1
        if size < 1 or x.shape[0] % size:
            raise ValueError(f"ghost_batch_size {size} does not divide the batch of {x.shape[0]} samples")
        return max(x.shape[0] // size, 1)


class BatchNorm1d(_FusedBatchNorm):
    __doc__ = f"Batch norm over (N, C) or (N, C, L). {_FusedBatchNorm.__doc__}"
    _input_dims = (2, 3)


class BatchNorm2d(_FusedBatchNorm):
    __doc__ = f"Batch norm over (N, C, H, W). {_FusedBatchNorm.__doc__}"
    _input_dims = (4,)
