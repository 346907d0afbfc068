"""The normalization layers of a model, whichever library they come from, behind one small adapter."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from normlab.diagnosis.measuring.behaviour import norm_type
from normlab_kernels import L2Norm, NormalizeScale, OnlineBatchNorm

_TYPES: dict[type[nn.Module], str] = {
    _BatchNorm: "batch_norm",
    _InstanceNorm: "instance_norm",
    OnlineBatchNorm: "online_batch_norm",
    nn.GroupNorm: "group_norm",
    nn.LayerNorm: "layer_norm",
    nn.RMSNorm: "rms_norm",
    L2Norm: "l2_norm",
    NormalizeScale: "normalize_scale",
}
_DEFAULT_EPS = 1e-5
_EPS_NAMES = ("eps", "epsilon", "variance_epsilon")


@dataclass(frozen=True)
class Norm:
    name: str
    """The prefix of its keys in the state dict."""
    module: nn.Module
    type: str
    """As a spec would call it."""
    input_shape: tuple[int, ...] | None = None
    """Of one sample, where that is known without running the model."""

    @classmethod
    def at(cls, model: nn.Module, name: str) -> "Norm":
        module = model.get_submodule(name)
        return cls(name, module, _declared_type(module) or "")

    @property
    def channels(self) -> int:
        if self.input_shape is not None:
            return self.input_shape[0]
        per_channel = (self.tensor(name) for name in ("running_mean", "weight"))
        known = next((len(tensor) for tensor in per_channel if tensor is not None and tensor.dim()), 0)
        return known or int(getattr(self.module, "num_features", 0))

    @property
    def has_running_statistics(self) -> bool:
        return _has_running_statistics(self.module)

    @property
    def can_keep_statistics(self) -> bool:
        """Whether running statistics would be used, if it were given some."""
        return self.has_running_statistics or isinstance(self.module, _BatchNorm)

    @property
    def is_hand_written(self) -> bool:
        return _declared_type(self.module) is None

    @property
    def is_always_frozen(self) -> bool:
        """Whether it keeps its statistics in train mode too. The frozen classes have no momentum."""
        return bool(getattr(self.module, "frozen", not hasattr(self.module, "momentum")))

    @property
    def eps(self) -> float:
        values = (getattr(self.module, name, None) for name in _EPS_NAMES)
        return next((float(each) for each in values if isinstance(each, int | float)), _DEFAULT_EPS)

    @property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The running mean and variance themselves, as vectors."""
        mean, variance = self.tensor("running_mean"), self.tensor("running_var")
        assert mean is not None
        assert variance is not None
        return mean.detach().view(-1), variance.detach().view(-1)

    def normalized_together(self, batch_size: int, ranks: int) -> int | None:
        """How many samples of a training batch share their statistics; null if the layer needs no batch."""
        if self.type != "batch_norm":
            return 1 if self.type == "instance_norm" else None
        shared_by = getattr(
            self.module, "statistics_group_size", int(not isinstance(self.module, nn.SyncBatchNorm))
        )
        return getattr(self.module, "ghost_batch_size", None) or max(
            batch_size * (shared_by or ranks) // ranks, 1
        )

    def tensor(self, name: str) -> Tensor | None:
        value = getattr(self.module, name, None)
        return value if isinstance(value, Tensor) else None

    def per_channel_tensors(self) -> dict[str, Tensor]:
        """Its statistics, weight and bias. A weight for each position is averaged over the positions."""

        def per_channel(tensor: Tensor) -> Tensor:
            if tensor.shape == (self.channels,) and getattr(self.module, "size", None) is None:
                return tensor
            if self.input_shape is not None:
                tensor = tensor.broadcast_to(1, *self.input_shape)
            return tensor.reshape(max(self.channels, 1), -1).mean(1)

        tensors = {name: self.tensor(name) for name in ("running_mean", "running_var", "weight", "bias")}
        return {name: per_channel(each) for name, each in tensors.items() if each is not None}

    def channel_dim(self, x: Tensor) -> int:
        """Some subclasses take their channels last, and transpose inside."""
        return -1 if x.shape[1] != self.channels == x.shape[-1] else 1

    def within(self, copy: nn.Module) -> "Norm":
        """The same layer in a copy of its model."""
        return Norm(self.name, copy.get_submodule(self.name), self.type, self.input_shape)


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def find_norms(model: nn.Module) -> list[Norm]:
    """In the order in which the model holds them, and named as its unwrapped state dict names them.

    A module of an unknown class is tried on random numbers, once for each class and shape.
    """
    norms, tried = list[Norm](), dict[object, str | None]()
    for name, module in unwrap(model).named_modules():
        kind = _declared_type(module)
        if kind is None and _may_be_hand_written(module):
            settings = [
                each
                for each in vars(module).values()
                if isinstance(each, int | str | tuple) or callable(each)
            ]
            key = (
                type(module),
                repr([*settings, *(each.size() for each in module.parameters() if not is_lazy(each))]),
            )
            kind = tried[key] if key in tried else tried.setdefault(key, norm_type(module))
        if kind is not None:
            norms.append(Norm(name, module, kind))
    return norms


def _may_be_hand_written(module: nn.Module) -> bool:
    """A wrapper is not the norm that it holds, so its only children may be such as an activation."""

    def is_stock(each: nn.Module) -> bool:
        return type(each).__module__.startswith("torch.")

    return not is_stock(module) and all(
        is_stock(child) and not (child._parameters or child._modules or _declared_type(child))
        for child in module.children()
    )


def _declared_type(module: nn.Module) -> str | None:
    known = next((name for kind, name in _TYPES.items() if isinstance(module, kind)), None)
    # The frozen batch norms of torchvision, timm and DETR share only their buffers' names with PyTorch's.
    owns_statistics = {"running_mean", "running_var"} <= dict(module.named_buffers(recurse=False)).keys()
    return known or ("batch_norm" if owns_statistics else None)


def _has_running_statistics(module: nn.Module) -> bool:
    return all(isinstance(getattr(module, name, None), Tensor) for name in ("running_mean", "running_var"))
