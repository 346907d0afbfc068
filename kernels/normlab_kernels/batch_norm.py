"""Drop-in replacements for PyTorch's batch norms."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_module_registration_hook

from normlab_kernels import checks, functional, stock
from normlab_kernels.backend import BatchNormOptions, Running
from normlab_kernels.buffers import WideBuffers, widen_buffers
from normlab_kernels.geometry import in_stock_layout
from normlab_kernels.modes import FxLeaf

# What is taken from n in the variance that normalizes, and in the one that is stored.
_CORRECTIONS = {"running": (0, 1), "both": (1, 1), "none": (0, 0)}

# The options that PyTorch's layers lack, at the values that give PyTorch's behaviour.
ADDED_DEFAULTS = {
    "activation": None,
    "bessel": "running",
    "initial_variance": 1.0,
    "statistics_group_size": 1,
    "ghost_batch_size": None,
    "frozen": False,
    "max_pool": False,
    "renorm": False,
    "renorm_warmup": 1000,
}


class BatchNormBase(FxLeaf, WideBuffers, _BatchNorm):
    """PyTorch's arguments, and these:

    activation: "relu" gives relu(norm(x) + residual) in one kernel.
    bessel: which variances divide by n − 1: the "running" one, "both", or "none".
    initial_variance: where the running variance starts.
    statistics_group_size: ranks that share their statistics: 1 is local, 0 is all, k is each run of k.
    ghost_batch_size: each run of this many samples is normalized on its own.
    frozen: normalize with the running values in training too, and leave them as they are.
    max_pool: follow with a 2×2 max pool of stride 2, in the same kernel where there is one.
    renorm: batch renormalization, which corrects the batch's statistics towards the running ones.
    renorm_warmup: over so many batches, the limits of that correction open from none to their widest.
    """

    renorm, renorm_warmup = False, 1000  # for layers that were pickled before these existed

    __constants__ = [*_BatchNorm.__constants__, *ADDED_DEFAULTS]  # noqa: RUF012 (for TorchScript)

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
        renorm: bool = False,
        renorm_warmup: int = 1000,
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
        checks.check_count("renorm_warmup", renorm_warmup, minimum=0)
        if renorm and not track_running_stats:
            raise ValueError("renorm needs track_running_stats=True: it corrects towards the running values")
        if renorm and (ghost_batch_size is not None or statistics_group_size != 1):
            raise ValueError("renorm cannot be combined with ghost_batch_size or statistics_group_size")
        if max_pool and not isinstance(self, nn.BatchNorm2d):
            raise ValueError("max_pool needs images: use BatchNorm2d")

        # The base class resets the running values, which reads this.
        self.initial_variance = initial_variance
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.activation = activation
        self.bessel = bessel
        self.statistics_group_size = statistics_group_size
        self.ghost_batch_size = ghost_batch_size
        self.frozen = frozen
        self.max_pool = max_pool
        self.renorm = renorm
        self.renorm_warmup = renorm_warmup
        widen_buffers(self)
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

    def forward(
        self, input: Tensor, residual: Tensor | None = None, relu: bool = False, mask: Tensor | None = None
    ) -> Tensor:
        """`relu` does for one call what `activation="relu"` does for all.

        `mask` has the input's shape without the channels, and is true where the input is real.
        """
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        if mask is not None and self.max_pool:
            raise ValueError("max_pool takes no mask: pool after the layer, and shrink the mask to match")
        relu = relu or self.activation is not None
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._scripted_forward(input, residual, relu, mask)
        return self._eager_forward(input, residual, relu, mask)

    def extra_repr(self) -> str:
        added = [f"{name}={value!r}" for name, value in added_options(self).items()]
        return ", ".join([super().extra_repr(), *added])  # type: ignore[no-untyped-call]

    def _eager_forward(self, x: Tensor, residual: Tensor | None, relu: bool, mask: Tensor | None) -> Tensor:
        if self.max_pool and (x.dim() != 4 or x.shape[2] < 2 or x.shape[3] < 2):
            raise ValueError(f"max_pool needs images of at least 2×2, got an input of {tuple(x.shape)}")
        if residual is not None:
            x, residual = checks.promoted(x, residual)
        weight: Tensor | None
        bias: Tensor | None
        try:  # a tenth of the time that Module.__getattr__ takes
            parameters, buffers = self._parameters, self._buffers
            weight, bias = parameters["weight"], parameters["bias"]
            mean, var, batches = (
                buffers["running_mean"],
                buffers["running_var"],
                buffers["num_batches_tracked"],
            )
        except KeyError:  # pruning or a parametrization has moved one
            weight, bias = self.weight, self.bias
            mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked

        learning = self.training and not self.frozen
        stateless = mean is None or var is None or (learning and not self.track_running_stats)
        options = BatchNormOptions(
            self.eps,
            0.0 if self.momentum is None and batches is None else self.momentum,
            relu,
            learning or stateless,
            self._ghost_batches(x) if learning and self.ghost_batch_size is not None else 1,
            *_CORRECTIONS[self.bessel],
            self.max_pool,
        )
        x, group_size = in_stock_layout(x), self.statistics_group_size if learning else 1
        running = None if stateless else Running(mean, var, batches)  # type: ignore[arg-type]
        if mask is not None:
            mask = checks.checked_mask(mask, x)
        if self.renorm and learning and running is not None and batches is not None:
            weight, bias = functional.renormalized(
                x, weight, bias, running, options, mask, self.renorm_warmup
            )
        if (stateless or batches is not None) and checks.are_ready(x, (weight, bias, mean, var), batches):
            return functional.batch_norm(x, residual, weight, bias, running, options, group_size, mask)
        return functional.batch_norm_of_any_state(
            x, residual, weight, bias, running, options, group_size, mask
        )

    def _scripted_forward(
        self, x: Tensor, residual: Tensor | None, relu: bool, mask: Tensor | None
    ) -> Tensor:
        learning = self.training and not self.frozen
        if learning and self.statistics_group_size != 1:
            raise RuntimeError("a scripted layer cannot share statistics across ranks")
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        running: Running | None = None
        if mean is not None and var is not None:  # noqa: SIM102 (TorchScript decides this one as it compiles)
            if self.track_running_stats or not learning:
                running = Running(mean, var, torch.tensor(0) if batches is None else batches)
        options = BatchNormOptions(
            float(self.eps),
            (0.0 if batches is None else None) if self.momentum is None else float(self.momentum),
            relu,
            learning or running is None,
            self._ghost_batches(x) if learning else 1,
            int(self.bessel == "both"),
            int(self.bessel != "none"),
            self.max_pool,
            False,
            0,
        )
        if self.renorm and learning and running is not None:
            batch_mean, variance = stock.moments(x, options, mask)
            scale, shift = stock.renormalized(
                self.weight, self.bias, batch_mean, variance, running, options.eps, self.renorm_warmup
            )
            return stock.batch_norm(x, residual, scale, shift, running, options, mask)
        return stock.batch_norm(x, residual, self.weight, self.bias, running, options, mask)

    def _start_running_stats(self) -> None:
        if self.track_running_stats:
            starts = (0, self.initial_variance, 0)
            buffers = (self.running_mean, self.running_var, self.num_batches_tracked)
            for buffer, start in zip(buffers, starts, strict=True):
                if buffer is not None:
                    buffer.fill_(start)

    def _ghost_batches(self, x: Tensor) -> int:
        size = self.ghost_batch_size
        if size is None:
            return 1
        if size < 1 or x.shape[0] % size != 0:
            raise ValueError(f"ghost_batch_size {size} does not divide the batch of {x.shape[0]} samples")
        return max(x.shape[0] // size, 1)


class BatchNorm1d(BatchNormBase, nn.BatchNorm1d):
    __doc__ = f"Batch norm over (N, C) or (N, C, L). {BatchNormBase.__doc__}"


class BatchNorm2d(BatchNormBase, nn.BatchNorm2d):
    __doc__ = f"Batch norm over (N, C, H, W). {BatchNormBase.__doc__}"


class BatchNorm3d(BatchNormBase, nn.BatchNorm3d):
    __doc__ = f"Batch norm over (N, C, D, H, W). {BatchNormBase.__doc__}"


def added_options(layer: nn.Module) -> dict[str, Any]:
    """The options in which one of our batch norms differs from PyTorch's."""
    settings = {name: getattr(layer, name) for name in ADDED_DEFAULTS}
    return {name: value for name, value in settings.items() if value != ADDED_DEFAULTS[name]}


def options_lost_in_stock(layer: nn.Module) -> str:
    """Those that no layer of PyTorch's can stand in for, written as arguments. Empty if there are none."""
    options = added_options(layer)
    options.pop("initial_variance", None)  # it is in the running variance by now
    if options.get("statistics_group_size") == 0:  # as in SyncBatchNorm
        del options["statistics_group_size"]
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _refuse_lossy_sync(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """`convert_sync_batchnorm` builds PyTorch's layer from our tensors, and knows none of our options."""
    if type(new) is not nn.SyncBatchNorm or not isinstance(old := getattr(parent, name, None), BatchNormBase):
        return
    if new.running_mean is old.running_mean and (lost := options_lost_in_stock(old)):
        raise ValueError(
            f"convert_sync_batchnorm (Lightning's sync_batchnorm=True) would drop {lost} from {old}. "
            "Use normlab_kernels.convert(model, statistics_group_size=0) in its place"
        )


register_module_module_registration_hook(_refuse_lossy_sync)
