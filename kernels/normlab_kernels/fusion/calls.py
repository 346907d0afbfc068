"""What a fused method calls at run time.

Each call checks afresh that fusing is safe, because layers may be replaced or hooked at any time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from normlab_kernels import autograd
from normlab_kernels.batch_norm import BatchNormBase
from normlab_kernels.modes import is_transforming

RELU_FUNCTIONS = (nn.functional.relu, torch.relu, torch.relu_)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
MAX_POOLS = (nn.MaxPool2d, nn.MaxPool3d)


class Pending:
    """A norm's output that has not been computed yet, in case an add and a ReLU follow."""

    def __init__(self, norm: nn.Module, x: Tensor, residual: Tensor | None = None) -> None:
        self.norm, self.x, self.residual = norm, x, residual

    def computed(self) -> Any:
        return self.norm(self.x) if self.residual is None else self.norm(self.x) + self.residual

    def relu(self) -> Any:
        # By keyword, so that a pre-hook sees the same arguments as in the unfused model.
        return self.norm(self.x, residual=self.residual, relu=True)

    relu_ = relu

    def can_add(self, other: Any) -> bool:
        x = self.x
        return (
            self.residual is None
            and isinstance(other, Tensor)
            and (other.shape, other.dtype, other.device) == (x.shape, x.dtype, x.device)
            and other.is_contiguous() == x.is_contiguous()
        )


def defer(norm: nn.Module, x: Any) -> Any:
    """norm(x), or a `Pending` for it."""
    if is_fusible(norm) and isinstance(x, Tensor) and not _shows_output(norm):
        return Pending(norm, x)
    return norm(x)


def add(left: Any, right: Any, in_place: bool = False) -> Any:
    """left + right, or left += right, where one of them may be pending."""
    for term, other in ((left, right), (right, left)):
        if isinstance(term, Pending) and term.can_add(other):
            return Pending(term.norm, term.x, other)
    left, right = (term.computed() if isinstance(term, Pending) else term for term in (left, right))
    if not in_place:
        return left + right
    left += right
    return left


def call(layer: Callable[..., Any], value: Any, **options: Any) -> Any:
    """layer(value, **options), where the value may be pending."""
    if isinstance(value, Pending):
        if not isinstance(layer, nn.Module):
            if layer in RELU_FUNCTIONS:
                return value.relu()
        elif not (layer._forward_pre_hooks or _shows_output(layer)):
            if type(layer) is nn.ReLU:
                return value.relu()
            if type(layer) is nn.Identity:
                return value
        value = value.computed()
    y = layer(value, **options)
    if type(layer) in CONVOLUTIONS or type(layer) in MAX_POOLS:
        _forget_input(y, value)
    return y


def is_fusible(layer: object) -> bool:
    """Whether it is one of our batch norms, and does nothing after normalizing."""
    return (
        getattr(type(layer), "forward", None) is BatchNormBase.forward
        and vars(layer)["activation"] is None
        and not vars(layer)["max_pool"]
    )


def _shows_output(layer: nn.Module) -> bool:
    """Whether anything but the caller gets to see the layer's output, or that output's gradient."""
    return bool(
        layer._forward_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _forget_input(y: Any, activation: Any) -> None:
    """Let the convolution or pool that made y drop its saved input, if that is the output of norm + ReLU.

    The norm has kept its own input, from which one cheap kernel gives the same bits again. This is where
    fusing saves memory: an in-place ReLU already shares its output with the layer that follows.
    """
    if torch.compiler.is_compiling() or type(y) is not Tensor or type(activation) is not Tensor:
        return
    node, norm = y.grad_fn, activation.grad_fn
    if node is None or not autograd.can_repeat(norm) or activation._version or is_transforming():
        return
    # Under checkpointing or offloading, other hooks decide what is kept.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) or node.next_functions[0][0] is not norm:
        return
    saved: Any = node
    if node.name() == "ConvolutionBackward0":
        saved._raw_saved_input.register_hooks(lambda _: norm, autograd.repeated_output)
    elif node.name() in ("MaxPool2DWithIndicesBackward0", "MaxPool3DWithIndicesBackward0"):
        # A pool has kept its indices, and reads only the shape and the layout of its input.
        saved._raw_saved_self.register_hooks(
            lambda _: norm, lambda _: torch.empty_like(autograd.saved(norm)[0])
        )
