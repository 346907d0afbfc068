"""Layers that divide each vector by its norm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from normlab_kernels import checks, functional
from normlab_kernels.autograd import regularized
from normlab_kernels.backend import VectorNormOptions
from normlab_kernels.modes import FxLeaf, is_exporting

_L2 = VectorNormOptions(p=2.0, eps=0.0, whole_sample=True)


class L2Norm(FxLeaf):
    """Divides each sample by the L2 norm of all its values. A zero sample stays zero."""

    def forward(self, x: Tensor) -> Tensor:
        checks.check_input(x)
        return functional.vector_norm(x, None, _L2)


class NormalizeScale(FxLeaf):
    """Divides the channels at each position by (Σ|x|ᵖ + eps)^(1/p), and multiplies by a learned weight.

    p: positive; `math.inf` divides by max|x| + eps.
    scale: where the weight starts. The default, num_features^(1/p), gives outputs of unit size.
    size: the weight's shape, which broadcasts against one sample. The default is a weight for each channel.
    across_spatial: take the norm over the whole sample. `scale` is then required.
    l1, l2, grad_scale: the weight's gradient becomes grad_scale·(gradient + l1·sign(w) + l2·w).
    """

    def __init__(
        self,
        num_features: int,
        p: float = 2.0,
        eps: float = 1e-10,
        scale: float | None = None,
        *,
        size: Sequence[int] | None = None,
        across_spatial: bool = False,
        l1: float = 0.0,
        l2: float = 0.0,
        grad_scale: float = 1.0,
    ) -> None:
        checks.check_count("num_features", num_features)
        if not checks.is_positive(p):
            raise ValueError(f"p must be positive, not {p!r}")
        for name, value in (("eps", eps), ("l1", l1), ("l2", l2), ("grad_scale", grad_scale)):
            checks.check_number(name, value)
        if not isinstance(size, Sequence | None):
            raise ValueError(f"size must be a sequence of integers, not {size!r}")
        for extent in size or ():
            checks.check_count("each entry of size", extent)
        super().__init__()
        self.num_features = num_features
        self.p = float(p)
        self.eps = eps
        self.scale = _default_scale(num_features, p, across_spatial) if scale is None else scale
        checks.check_number("scale", self.scale, low=-_LARGEST_SCALE, high=_LARGEST_SCALE)
        self.size = None if size is None else tuple(size)
        self.across_spatial = across_spatial
        self.l1 = l1
        self.l2 = l2
        self.grad_scale = grad_scale
        self.weight = nn.Parameter(torch.empty((num_features,) if self.size is None else self.size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        checks.check_input(x, self.num_features)
        weight: Tensor = self.weight
        if (self.l1 or self.l2 or self.grad_scale != 1) and not is_exporting():
            weight = regularized(weight, self.l1, self.l2, self.grad_scale)
        if self.size is None:
            weight = checks.checked_parameter("weight", weight, x)
        else:
            weight = _against_sample(weight, x)
        return functional.vector_norm(x, weight, VectorNormOptions(self.p, self.eps, self.across_spatial))

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, p={self.p}, eps={self.eps}, scale={self.scale}, size={self.size}, "
            f"across_spatial={self.across_spatial}, l1={self.l1}, l2={self.l2}, grad_scale={self.grad_scale}"
        )


_LARGEST_SCALE = torch.finfo(torch.float32).max


def _default_scale(num_features: int, p: float, across_spatial: bool) -> float:
    if across_spatial:
        raise ValueError("across_spatial needs a scale: the size of a sample is not known yet")
    if math.log(num_features) / p > math.log(_LARGEST_SCALE):
        raise ValueError(f"the default scale, {num_features}^(1/{p}), overflows float32: use a larger p")
    return math.pow(num_features, 1 / p)


def _against_sample(weight: Tensor, x: Tensor) -> Tensor:
    """The weight with a dimension for each of a sample's. BigDL's sizes have a leading 1 for the batch."""
    checks.check_device("weight", weight, x)
    shape, sample = (1,) * (x.dim() - weight.dim()) + tuple(weight.shape), (1, *x.shape[1:])
    if len(shape) > x.dim() or any(have not in (1, want) for have, want in zip(shape, sample, strict=True)):
        raise ValueError(f"size {tuple(weight.shape)} does not broadcast against a sample of {sample[1:]}")
    return checks.as_vector(weight, x).view(shape[1:])
