"""The normalization layers. A registered class is all that the spec, `compare` and training need of one."""

import math
from decimal import Decimal
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_serializer, model_validator

from normlab.spec.base import (
    FLOAT32_MAX,
    AnyCase,
    Count,
    CountOrZero,
    Fraction,
    NoBoolean,
    NonNegative,
    Number,
    Positive,
    Shape,
    show_shape,
)
from normlab.spec.layers import BaseLayer, Misfit
from normlab.spec.lazy import Module, kernels, nn
from normlab.spec.registry import Registry


def complement(weight: float) -> float:
    """1 − weight, in decimal, so that a decay of 0.99 is a momentum of exactly 0.01."""
    return float(1 - Decimal(repr(weight)))


class BaseNorm(BaseLayer):
    """Its channels are the first axis of `shape`, and its module keeps that shape."""

    complexity: ClassVar[int] = 3
    """Of tied norms, the lowest is recommended: 0 for none, 1 if it is the same in train and eval mode, 2 if
    it keeps running statistics, and 3 if PyTorch lacks it."""
    suffers_from_bias: ClassVar[bool] = False
    """Whether a bias in the layer before it can drown the input."""
    mixes_samples: ClassVar[bool] = False
    """Whether one sample's output depends on the others in training."""

    @classmethod
    def is_compared(cls, features: Shape) -> bool:
        """Whether `normlab compare` tries it on samples of this shape."""
        return True

    @property
    def has_bias(self) -> bool:
        """Whether it learns a shift, which makes a bias in the layer before it redundant."""
        return False


NORMS = Registry[BaseNorm]()


class RunningNorm(BaseNorm):
    """A layer that keeps running statistics."""

    mixes_samples = True

    eps: Positive = 1e-5
    """Added to the variance."""
    momentum: Fraction | None
    decay: Fraction | None = Field(default=None, exclude=True)
    """The weight of the old running value, as in Keras and LBANN: 1 − momentum. Give one or the other."""

    @model_validator(mode="after")
    def _turn_decay_into_momentum(self) -> Self:
        if self.decay is not None:
            if "momentum" in self.model_fields_set:
                raise ValueError("give momentum or decay, not both: decay is 1 − momentum")
            object.__setattr__(self, "momentum", complement(self.decay))
            object.__setattr__(self, "decay", None)
        return self


@NORMS.register
class BatchNorm(RunningNorm):
    """Normalizes each channel with the batch's statistics in training, and with running ones in eval."""

    complexity = 2

    type: Literal["batch_norm"] = "batch_norm"
    momentum: Fraction | None = 0.1
    """The weight of the new batch in the running values, as in PyTorch. Null averages all batches alike."""
    affine: bool = True
    """Whether to learn a weight and a bias for each channel."""
    bias: bool = True
    """False leaves out the bias and keeps the weight."""
    track_running_stats: bool = True
    """False normalizes with the batch's statistics in eval too."""
    bessel: Annotated[Literal["running", "both", "none"], AnyCase] = "running"
    """Which variances divide by n − 1: the running one (PyTorch), both (LBANN) or none (ONNX)."""
    initial_variance: NonNegative = 1.0
    """Where the running variance starts."""
    statistics_group_size: CountOrZero = 1
    """The ranks that share statistics: 1 is each rank alone, 0 is all, and k is each run of k ranks."""
    ghost_batch_size: Count | None = None
    """Normalize each run of this many samples on its own. It must divide each rank's batch."""
    frozen: bool = False
    """Normalize with the running values in training too, and never update them."""
    renorm: bool = False
    """Batch renormalization, for small batches: training corrects each batch towards the running values."""
    renorm_warmup: CountOrZero = 1000
    """The steps over which the limits of that correction open."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.ghost_batch_size is not None and self.statistics_group_size != 1:
            raise ValueError("a ghost batch is local: remove ghost_batch_size or statistics_group_size")
        if self.frozen and not self.track_running_stats:
            raise ValueError("frozen normalizes with the running values: set track_running_stats to true")
        if self.renorm and not self.track_running_stats:
            raise ValueError("renorm corrects towards the running values: set track_running_stats to true")
        if self.renorm and (self.ghost_batch_size is not None or self.statistics_group_size != 1):
            raise ValueError(
                "renorm works on one rank's whole batch: remove ghost_batch_size and statistics_group_size"
            )
        return self

    @property
    def has_bias(self) -> bool:
        return self.affine and self.bias

    def parameter_count(self, shape: Shape) -> int:
        return shape[0] * (self.affine + self.has_bias)

    def build(self, shape: Shape) -> Module:
        module = kernels.BatchNorm2d if len(shape) == 3 else kernels.BatchNorm1d
        return module(shape[0], **self.options())


@NORMS.register
class OnlineBatchNorm(RunningNorm):
    """Normalizes one sample at a time with the running statistics, so it trains at batch size 1."""

    type: Literal["online_batch_norm"] = "online_batch_norm"
    momentum: Fraction = 0.01
    """The weight of each new sample in the running values."""
    track_variance: bool = True
    """False lets the variance decay whatever the data, as flutter_ml's layer does."""
    control: bool = True
    """Whether to correct the gradient with the control process of Online Normalization."""

    @property
    def has_bias(self) -> bool:
        return True

    def parameter_count(self, shape: Shape) -> int:
        return 2 * shape[0]

    def build(self, shape: Shape) -> Module:
        return kernels.OnlineBatchNorm(shape[0], **self.options())


@NORMS.register
class L2Norm(BaseNorm):
    """Divides each sample by the L2 norm of all its values."""

    suffers_from_bias = True

    type: Literal["l2_norm"] = "l2_norm"

    def build(self, shape: Shape) -> Module:
        return kernels.L2Norm()


@NORMS.register
class NormalizeScale(BaseNorm):
    """Divides the channels at each position by their p-norm, and multiplies by a learned weight."""

    suffers_from_bias = True

    type: Literal["normalize_scale"] = "normalize_scale"
    p: Annotated[float, Field(gt=0), NoBoolean] = 2.0
    """The norm's order. `Infinity` divides by the largest magnitude."""
    eps: NonNegative = 1e-10
    """Added to Σ|x|ᵖ, inside the root."""
    scale: Number | None = None
    """Where the weight starts. The default, channels^(1/p), gives outputs of unit size."""
    size: Annotated[list[Count], Field(max_length=4)] | None = None
    """The weight's shape, which broadcasts against one sample. The default is a weight for each channel."""
    across_spatial: bool = False
    """Take the norm over the whole sample. `scale` is then required."""
    l1: NonNegative = 0.0
    """Adds l1·sign(w) to the weight's gradient."""
    l2: NonNegative = 0.0
    """Adds l2·w to the weight's gradient."""
    grad_scale: NonNegative = 1.0
    """Multiplies the weight's gradient."""

    @field_serializer("p", when_used="json")
    def _spell_infinity(self, p: float) -> float | Literal["Infinity"]:
        return "Infinity" if math.isinf(p) else p

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.across_spatial and self.scale is None:
            raise ValueError("across_spatial needs a scale, such as 20")
        return self

    def output_shape(self, shape: Shape) -> Shape:
        if self.scale is None and math.log(shape[0]) / self.p > math.log(FLOAT32_MAX):
            raise Misfit(f"the default scale, {shape[0]}^(1/{self.p}), overflows float32; use a larger p")
        if self.size and len(shape) == 2 and self.size[-1] > 1:
            raise Misfit(f"size {self.size} would tie a signal to one length; use [{shape[0]}, 1] or [1]")
        if self.size is not None and not _broadcasts(self.size, (1, *shape)):
            per_channel = [shape[0], *(1 for _ in shape[1:])]
            raise Misfit(
                f"size {self.size} does not broadcast against a sample of {show_shape(shape)}; "
                f"use {per_channel} or [1], or leave it out"
            )
        return shape

    def parameter_count(self, shape: Shape) -> int:
        return shape[0] if self.size is None else math.prod(self.size)

    def build(self, shape: Shape) -> Module:
        return kernels.NormalizeScale(shape[0], **self.options())


def _broadcasts(size: list[int], shape: Shape) -> bool:
    pairs = zip(reversed(size), reversed(shape), strict=False)
    return len(size) <= len(shape) and all(have in (1, want) for have, want in pairs)


class _SampleNorm(BaseNorm):
    """A baseline: it takes its statistics from each sample alone."""

    complexity = 1

    eps: Positive = 1e-5
    """Added under the root."""
    affine: bool = True
    """Whether to learn a weight and a bias for each channel."""

    @property
    def has_bias(self) -> bool:
        return self.affine

    def parameter_count(self, shape: Shape) -> int:
        return shape[0] * (self.affine + self.has_bias)

    def _check_spread(self, values: int, remedy: str) -> None:
        if values == 1:
            raise Misfit(f"{self.type} would normalize one value on its own, which always gives 0; {remedy}")


@NORMS.register
class GroupNorm(_SampleNorm):
    """Normalizes each group of channels in each sample."""

    type: Literal["group_norm"] = "group_norm"
    groups: Count = 4
    """The number of groups. It must divide the channels."""

    def output_shape(self, shape: Shape) -> Shape:
        if shape[0] % self.groups:
            raise Misfit(
                f"{self.groups} groups do not divide {shape[0]} channels; "
                f"use a divisor, such as groups: {math.gcd(shape[0], self.groups)}"
            )
        self._check_spread(math.prod(shape) // self.groups, "use fewer groups")
        return shape

    def build(self, shape: Shape) -> Module:
        return kernels.GroupNorm(self.groups, shape[0], self.eps, self.affine)


@NORMS.register
class LayerNorm(_SampleNorm):
    """Normalizes each sample over all its values."""

    type: Literal["layer_norm"] = "layer_norm"

    def output_shape(self, shape: Shape) -> Shape:
        self._check_spread(math.prod(shape), "widen the layer before it")
        return shape

    def build(self, shape: Shape) -> Module:
        # On an image, nn.LayerNorm would learn a weight for each position.
        if len(shape) == 1:
            return kernels.LayerNorm(shape[0], self.eps, self.affine)
        return kernels.GroupNorm(1, shape[0], self.eps, self.affine)


@NORMS.register
class RMSNorm(_SampleNorm):
    """Divides each sample by the root mean square of all its values."""

    type: Literal["rms_norm"] = "rms_norm"
    affine: bool = True
    """Whether to learn a weight for each channel."""

    @property
    def has_bias(self) -> bool:
        return False

    def build(self, shape: Shape) -> Module:
        if len(shape) == 1:
            return kernels.RMSNorm(shape[0], self.eps, self.affine)
        return kernels.row_norm.SampleRMSNorm(shape[0], self.eps, self.affine)


@NORMS.register
class InstanceNorm(_SampleNorm):
    """Normalizes each channel of each image. A feature vector is normalized as a whole."""

    type: Literal["instance_norm"] = "instance_norm"

    @classmethod
    def is_compared(cls, features: Shape) -> bool:
        return len(features) > 1  # On a vector, it is layer norm.

    def output_shape(self, shape: Shape) -> Shape:
        self._check_spread(math.prod(shape[1:] or shape), "pool less before it, or use layer_norm")
        return shape

    def build(self, shape: Shape) -> Module:
        # As a group norm it takes any number of dimensions, and has the keys of nn.InstanceNorm2d.
        if len(shape) == 1:
            return kernels.LayerNorm(shape[0], self.eps, self.affine)
        return kernels.GroupNorm(shape[0], shape[0], self.eps, self.affine)


@NORMS.register
class DynamicTanh(BaseNorm):
    """weight·tanh(alpha·x) + bias, with a weight and a bias for each channel. It takes no statistics."""

    type: Literal["dynamic_tanh"] = "dynamic_tanh"
    alpha: Positive = 0.5
    """Where the one learned scale of the input starts."""

    def parameter_count(self, shape: Shape) -> int:
        return 2 * shape[0] + 1

    def build(self, shape: Shape) -> Module:
        return kernels.DynamicTanh(shape[0], self.alpha, channels_first=True)


@NORMS.register
class NoNorm(BaseNorm):
    """No normalization. It keeps its index, so the other layers have the same keys under every norm."""

    complexity = 0
    kept_outputs = 0

    type: Literal["none"] = "none"

    def build(self, shape: Shape) -> Module:
        return nn.Identity()
