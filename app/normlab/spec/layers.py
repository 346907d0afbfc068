"""The ordinary layers. Each class gives its fields, its shapes and costs, and its module."""

import keyword
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from normlab.spec.base import Count, Pixels, PixelsOrZero, ProperFraction, Shape, SpecModel, show_shape
from normlab.spec.lazy import Module, modules, nn
from normlab.spec.registry import Registry

if TYPE_CHECKING:
    from normlab.spec.network import Layer

# A submodule cannot share its name with an attribute of torch.nn.Sequential or of an exported module.
_TAKEN_BY_TORCH = frozenset(
    """add_module add_submodule append apply bfloat16 buffers call_super_init children code compile cpu cuda
    double dump_patches eval extend extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule graph half insert ipu load_state_dict meta modules mtia named_buffers named_children
    named_modules named_parameters parameters pop recompile requires_grad_ set_extra_state set_submodule
    share_memory state_dict to to_empty train training type xpu zero_grad T_destination""".split()  # noqa: SIM905
)


def _check_module_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier() and name[0].isalpha()):
        raise ValueError("a name starts with a letter, and has only letters, digits and underscores")
    if name in _TAKEN_BY_TORCH or name.startswith("register_") or keyword.iskeyword(name):
        raise ValueError(f"PyTorch keeps the name '{name}' for itself; choose another")
    return name


class Misfit(Exception):
    """A layer cannot take the input that reaches it. The message says what to do."""


class BaseLayer(SpecModel):
    """In every method, `shape` is that of one input sample. Only `build` may use torch."""

    kept_outputs: ClassVar[int] = 1
    """How many tensors of its output's size it keeps for the backward pass."""

    type: str
    name: Annotated[str, Field(max_length=100), AfterValidator(_check_module_name)] | None = None
    """The layer's key in a checkpoint. Without one, that is its index, as in `torch.nn.Sequential`."""

    def output_shape(self, shape: Shape) -> Shape:
        """Raises `Misfit` if the layer cannot take this input."""
        return shape

    def parameter_count(self, shape: Shape) -> int:
        return 0

    def multiply_adds(self, shape: Shape) -> int:
        return 0

    def kept_values(self, shape: Shape, output: Shape) -> int:
        """The values of one sample that it keeps for the backward pass."""
        return self.kept_outputs * math.prod(output)

    def build(self, shape: Shape) -> Module:
        raise NotImplementedError(f"the layer {self.type} has no module")

    def options(self) -> dict[str, Any]:
        """For a module whose arguments are named as the layer's fields."""
        return self.model_dump(exclude={"type", "name"})

    def _image(self, shape: Shape) -> Shape:
        if len(shape) == 1:
            raise Misfit(
                f"{self.type} needs an image or a signal, and gets a vector of {shape[0]} features; "
                "move it before any flatten, or use linear layers"
            )
        return shape

    def _slide(self, shape: Shape, kernel: int, stride: int, padding: int, usual_padding: int) -> Shape:
        """The height and width, or the length, that is left after a window has moved over the input."""
        sides = self._image(shape)[1:]
        if len(sides) == 1:
            if padding != usual_padding:
                raise Misfit("a signal is padded so that only the stride shortens it; remove padding")
            return (math.ceil(sides[0] / stride),)
        if min(sides) + 2 * padding < kernel:
            raise Misfit(
                f"a kernel of {kernel} does not fit an image of {show_shape(sides)}; "
                "use a smaller kernel, more padding, or less pooling before it"
            )
        return tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)


class Block(BaseLayer):
    """A layer that holds other layers, which may be `norm` slots. Its own costs leave theirs out."""

    def parts(self, shape: Shape) -> Mapping[str, tuple[Sequence[BaseLayer], Shape]]:
        """Each part's layers and input shape, by the attribute under which the module holds it."""
        raise NotImplementedError

    def rows(self, shape: Shape) -> int:
        """How many inputs its parts get for one sample, such as one for each token."""
        return 1

    def assemble(self, shape: Shape, parts: Mapping[str, "nn.Sequential"]) -> Module:
        """In place of `build`."""
        raise NotImplementedError


LAYERS = Registry[BaseLayer]()


@LAYERS.register
class NormSlot(BaseLayer):
    """A slot that becomes `network.norm`."""

    type: Literal["norm"] = "norm"


@LAYERS.register
class Linear(BaseLayer):
    """A fully connected layer over a feature vector."""

    type: Literal["linear"] = "linear"
    features: Count | None = None
    """Output features. The default is the number of classes, or 1 for regression."""
    bias: bool = True
    """Whether to add a learned bias."""

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) > 1:
            raise Misfit(
                f"linear needs a feature vector, and gets {'an image' if shape[2:] else 'a signal'} "
                f"of {show_shape(shape)}; "
                "put flatten or global_avg_pool before it"
            )
        assert self.features is not None, "planning fills in the number of classes"
        return (self.features,)

    def parameter_count(self, shape: Shape) -> int:
        return (shape[0] + self.bias) * self.output_shape(shape)[0]

    def multiply_adds(self, shape: Shape) -> int:
        return shape[0] * self.output_shape(shape)[0]

    def build(self, shape: Shape) -> Module:
        return nn.Linear(shape[0], self.output_shape(shape)[0], bias=self.bias)


@LAYERS.register
class Conv(BaseLayer):
    """A convolution: 2-D with a square kernel on images, and 1-D on signals."""

    type: Literal["conv"] = "conv"
    channels: Count
    """Output channels."""
    kernel: Pixels = 3
    """The kernel's height and width, or its length."""
    stride: Pixels = 1
    """The step between windows."""
    padding: PixelsOrZero = Field(default_factory=lambda fields: fields.get("kernel", 0) // 2)
    """Zeros added on each side. The default is kernel // 2. A signal always keeps length / stride."""
    bias: bool = True
    """Whether to add a learned bias."""

    def output_shape(self, shape: Shape) -> Shape:
        return (self.channels, *self._slide(shape, self.kernel, self.stride, self.padding, self.kernel // 2))

    def parameter_count(self, shape: Shape) -> int:
        return (shape[0] * self._window(shape) + self.bias) * self.channels

    def multiply_adds(self, shape: Shape) -> int:
        return shape[0] * self._window(shape) * math.prod(self.output_shape(shape))

    def _window(self, shape: Shape) -> int:
        return math.prod(self.kernel for _ in shape[1:])

    def build(self, shape: Shape) -> Module:
        if len(shape) == 2:
            return modules.SignalConv(shape[0], self.channels, self.kernel, self.stride, self.bias)
        return nn.Conv2d(shape[0], self.channels, self.kernel, self.stride, self.padding, bias=self.bias)


class _Pool(BaseLayer):
    kernel: Pixels = 2
    """The window's height and width, or its length along a signal."""
    stride: Pixels = Field(default_factory=lambda fields: fields.get("kernel", 1))
    """The step between windows. The default is the kernel."""
    padding: PixelsOrZero = 0
    """Added on each side; at most half the kernel."""

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.padding > self.kernel // 2:
            raise ValueError(f"padding can be at most half the kernel, which is {self.kernel // 2}")
        return self

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self._slide(shape, self.kernel, self.stride, self.padding, 0))


@LAYERS.register
class MaxPool(_Pool):
    """The largest value of each window."""

    kept_outputs = 3  # The indices are int64.

    type: Literal["max_pool"] = "max_pool"

    def build(self, shape: Shape) -> Module:
        if len(shape) == 2:
            return modules.SignalMaxPool(self.kernel, self.stride)
        return nn.MaxPool2d(self.kernel, self.stride, self.padding)


@LAYERS.register
class AvgPool(_Pool):
    """The mean of each window."""

    type: Literal["avg_pool"] = "avg_pool"

    def build(self, shape: Shape) -> Module:
        if len(shape) == 2:
            return modules.SignalAvgPool(self.kernel, self.stride)
        return nn.AvgPool2d(self.kernel, self.stride, self.padding)


@LAYERS.register
class GlobalAvgPool(BaseLayer):
    """The mean of each channel, which turns an image or a signal into a feature vector."""

    type: Literal["global_avg_pool"] = "global_avg_pool"

    def output_shape(self, shape: Shape) -> Shape:
        return self._image(shape)[:1]

    def build(self, shape: Shape) -> Module:
        return modules.GlobalAvgPool()


@LAYERS.register
class Flatten(BaseLayer):
    """All of a sample's values as one feature vector."""

    kept_outputs = 0

    type: Literal["flatten"] = "flatten"

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def build(self, shape: Shape) -> Module:
        return nn.Flatten()


@LAYERS.register
class Dropout(BaseLayer):
    """Zeroes values at random in training."""

    kept_outputs = 2

    type: Literal["dropout"] = "dropout"
    p: ProperFraction = 0.5
    """The probability that a value is zeroed."""

    def build(self, shape: Shape) -> Module:
        return nn.Dropout(self.p)


@LAYERS.register
class ReLU(BaseLayer):
    """max(x, 0). It is fused into a batch norm that comes right before it."""

    type: Literal["relu"] = "relu"

    def build(self, shape: Shape) -> Module:
        return nn.ReLU()


@LAYERS.register
class GELU(BaseLayer):
    """x·Φ(x)."""

    type: Literal["gelu"] = "gelu"

    def build(self, shape: Shape) -> Module:
        return nn.GELU()


@LAYERS.register
class Sigmoid(BaseLayer):
    """1 / (1 + exp(−x))."""

    type: Literal["sigmoid"] = "sigmoid"

    def build(self, shape: Shape) -> Module:
        return nn.Sigmoid()


@LAYERS.register
class Tanh(BaseLayer):
    """The hyperbolic tangent."""

    type: Literal["tanh"] = "tanh"

    def build(self, shape: Shape) -> Module:
        return nn.Tanh()


@LAYERS.register
class Residual(Block):
    """layers(x) + x, with no activation of its own.

    Where the shapes differ, x goes through a 1×1 convolution (a linear layer for vectors) and a copy of the
    block's last norm. Keys in a checkpoint are under `body` and `shortcut`.
    """

    # The planner works out its parts, since the shortcut follows from the planned body.
    type: Literal["residual"] = "residual"
    layers: list["Layer"] = Field(min_length=1)
    """The block's body."""
    shortcut_bias: bool | None = None
    """Whether a projected shortcut has a bias. By default it has, unless its norm learns a shift."""

    def assemble(self, shape: Shape, parts: Mapping[str, "nn.Sequential"]) -> Module:
        return modules.ResidualBlock(parts["body"], parts["shortcut"])
