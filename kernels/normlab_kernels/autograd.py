"""One autograd node for each layer. Each keeps its input for the backward pass, and little else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from normlab_kernels.backend import (
    Backend,
    BatchNormOptions,
    Control,
    Gradients,
    OnlineOptions,
    Running,
    VectorNormOptions,
)
from normlab_kernels.geometry import laid_out_like, pooled_like


class BatchNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running | None,
        options: BatchNormOptions,
        backend: Backend,
    ) -> Tensor:
        residual = None if residual is None else laid_out_like(residual, x)
        y, statistics = backend.batch_norm_forward(x, residual, weight, bias, running, options)
        save(ctx, x, y if options.relu and residual is not None else None, weight, bias, statistics)
        ctx.options, ctx.backend = options, backend
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, bias, statistics = saved(ctx)
        grad = laid_out_like(grad, pooled_like(x) if ctx.options.max_pool else x)
        gradients = ctx.backend.batch_norm_backward(grad, x, y, weight, bias, statistics, ctx.options)
        return *wanted(ctx, gradients, grad), None, None, None


class OnlineFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        running: Running,
        control: Control | None,
        options: OnlineOptions,
        backend: Backend,
    ) -> Tensor:
        residual = None if residual is None else laid_out_like(residual, x)
        y, statistics = backend.online_forward(x, residual, weight, bias, running, options)
        save(ctx, x, y if options.relu and residual is not None else None, weight, bias, statistics)
        ctx.control, ctx.options, ctx.backend = control, options, backend
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, bias, statistics = saved(ctx)
        grad = laid_out_like(grad, x)
        gradients = ctx.backend.online_backward(
            grad, x, y, weight, bias, statistics, ctx.control, ctx.options
        )
        return *wanted(ctx, gradients, grad), None, None, None, None


class VectorNormFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, options: VectorNormOptions, backend: Backend
    ) -> Tensor:
        save(ctx, x, None, weight)
        ctx.options, ctx.backend = options, backend
        return backend.vector_norm_forward(x, weight, options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, weight = saved(ctx)
        return *ctx.backend.vector_norm_backward(laid_out_like(grad, x), x, weight, ctx.options), None, None


class Regularized(Function):
    """The weight itself, with BigDL's regularizers and gradient scale applied to its gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, l1: float, l2: float, grad_scale: float) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.l1, ctx.l2, ctx.grad_scale = l1, l2, grad_scale
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return ctx.grad_scale * (grad + ctx.l1 * weight.sign() + ctx.l2 * weight), None, None, None


# PyTorch leaves `apply` without types.
Apply = Callable[..., Tensor]
batch_norm: Apply = BatchNormFunction.apply
# Past the Python wrapper, which only serves tracers and takes a tenth of a small layer's time.
eager_batch_norm: Apply = super(Function, BatchNormFunction).apply
online_batch_norm: Apply = OnlineFunction.apply
vector_norm: Apply = VectorNormFunction.apply
regularized: Apply = Regularized.apply


def wanted(ctx: Any, gradients: Gradients, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of x, residual, weight and bias, with None for any input that was absent."""
    needs = ctx.needs_input_grad
    residual = grad if gradients.residual is None else gradients.residual
    return (
        gradients.x,
        residual if needs[1] else None,
        gradients.weight if needs[2] else None,
        gradients.bias if needs[3] else None,
    )


def save(ctx: Any, x: Tensor, y: Tensor | None, *vectors: Tensor | None) -> None:
    ctx.save_for_backward(x, y, *vectors)
    ctx.strides = None if torch.compiler.is_dynamo_compiling() else x.stride()


def saved(ctx: Any) -> tuple[Any, ...]:
    """What `save` was given, for a backward pass that is about to run."""
    # `once_differentiable` is not enough: given a constant gradient, it lets a gradient penalty pass as 0.
    if torch.is_grad_enabled():
        raise RuntimeError("normlab's layers have no second derivative, so create_graph=True cannot be used")
    x, y, *vectors = ctx.saved_tensors
    # Hooks that offload saved tensors may hand them back in another layout.
    if ctx.strides is not None and x.stride() != ctx.strides:
        x = x.new_empty_strided(x.shape, ctx.strides).copy_(x)
    return x, None if y is None else laid_out_like(y, x), *vectors
