"""One autograd node for each layer. Each keeps its input for the backward pass, and little else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from normlab_kernels import stock
from normlab_kernels.backend import (
    Backend,
    BatchNormOptions,
    Control,
    Gradients,
    OnlineOptions,
    RowNormOptions,
    Running,
    VectorNormOptions,
)
from normlab_kernels.geometry import laid_out_like, pooled_like
from normlab_kernels.modes import is_transforming

ONLINE_GRADIENT = "in training, OnlineBatchNorm's backward pass is not a derivative of its forward pass"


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
        mask: Tensor | None,
    ) -> Tensor:
        residual = None if residual is None else laid_out_like(residual, x)
        y, statistics = backend.batch_norm_forward(x, residual, weight, bias, running, options, None, mask)
        save(ctx, x, y if options.relu and residual is not None else None, weight, bias, statistics, mask)
        ctx.options, ctx.backend, ctx.adds = options, backend, residual is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, bias, statistics, mask = saved(ctx)
        if needs_stock_operators(ctx, grad):
            found = _stock_batch_norm_gradients(ctx, grad, x, y, weight, bias, statistics, mask)
            return *found, None, None, None, None
        options = ctx.options
        grad = laid_out_like(grad, pooled_like(x) if options.max_pool else x)
        gradients = ctx.backend.batch_norm_backward(grad, x, y, weight, bias, statistics, options, None, mask)
        return *wanted(ctx, gradients, grad, mask), None, None, None, None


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
        if needs_stock_operators(ctx, grad):
            raise RuntimeError(f"create_graph=True and batched gradients cannot be used: {ONLINE_GRADIENT}")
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
        if needs_stock_operators(ctx, grad):
            return *_stock_vector_norm_gradients(ctx, grad, x, weight), None, None
        return *ctx.backend.vector_norm_backward(laid_out_like(grad, x), x, weight, ctx.options), None, None


class RowNormFunction(Function):
    """Returns y, and after a residual the stream too. Only eager mode comes here."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        dimensions: int,
        options: RowNormOptions,
        backend: Backend,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y, stream, statistics = backend.row_norm_forward(x, residual, weight, bias, options)
        ctx.save_for_backward(stream, weight, bias, statistics)
        ctx.strides, ctx.call = stream.stride(), (dimensions, options, backend)
        if residual is None:
            return y
        ctx.set_materialize_grads(False)
        return y, stream

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, stream_grad: Tensor | None = None) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        if grad is None:
            return stream_grad, stream_grad if needs[1] else None, None, None, None, None, None
        (x, weight, bias, statistics), (dimensions, options, backend) = ctx.saved_tensors, ctx.call
        if needs_stock_operators(ctx, grad) or not (
            stream_grad is None or torch._C._has_storage(stream_grad)
        ):
            layer = partial(stock.row_norm, shape=x.shape[x.dim() - dimensions :], options=options)
            dx, dweight, dbias = _gradients_through(layer, grad, x, weight, bias)
            if dx is not None and stream_grad is not None:
                dx = dx + stream_grad
        else:
            x = _with_strides(x, ctx.strides)
            stream_grad = None if stream_grad is None else laid_out_like(stream_grad, x)
            dx, dweight, dbias = backend.row_norm_backward(
                laid_out_like(grad, x), stream_grad, x, weight, bias, statistics, options
            )
        return dx, dx if needs[1] else None, dweight, dbias, None, None, None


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


class TransformableRegularized(Regularized):
    """The same in the form that `torch.func` needs, which is slower to call and cannot be compiled."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, *_: float) -> Tensor:  # type: ignore[override]
        return weight.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, ctx.l1, ctx.l2, ctx.grad_scale = inputs
        ctx.save_for_backward(weight)
        ctx.save_for_forward(weight)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent


# PyTorch leaves `apply` without types.
Apply = Callable[..., Tensor]
batch_norm: Apply = BatchNormFunction.apply
online_batch_norm: Apply = OnlineFunction.apply
vector_norm: Apply = VectorNormFunction.apply
# Past the Python wrapper, which only serves tracers and takes a tenth of a small layer's time.
eager_batch_norm: Apply = super(Function, BatchNormFunction).apply
eager_online_batch_norm: Apply = super(Function, OnlineFunction).apply
eager_vector_norm: Apply = super(Function, VectorNormFunction).apply
eager_row_norm: Callable[..., Any] = super(Function, RowNormFunction).apply


def regularized(weight: Tensor, l1: float, l2: float, grad_scale: float) -> Tensor:
    apply: Apply = TransformableRegularized.apply if is_transforming() else Regularized.apply
    return apply(weight, l1, l2, grad_scale)


def wanted(
    ctx: Any, gradients: Gradients, grad: Tensor, mask: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """The gradients of x, residual, weight and bias, with None for any input that was absent."""
    needs, (dx, residual, weight, bias) = ctx.needs_input_grad, gradients
    if needs[1] and residual is None:
        residual = stock.unpadded(grad, mask)
    return dx, residual if needs[1] else None, weight if needs[2] else None, bias if needs[3] else None


def save(ctx: Any, x: Tensor, y: Tensor | None, *vectors: Tensor | None) -> None:
    ctx.save_for_backward(x, y, *vectors)
    ctx.strides = None if is_dynamo_compiling() else x.stride()


def saved(ctx: Any) -> tuple[Any, ...]:
    """What `save` was given, for a backward pass that is about to run."""
    tensors: tuple[Any, ...] = ctx.saved_tensors
    x, y = tensors[:2]
    if y is None and ctx.strides is not None and x.stride() == ctx.strides:
        return tensors
    if ctx.strides is not None:
        x = _with_strides(x, ctx.strides)
    return x, None if y is None else laid_out_like(y, x), *tensors[2:]


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    # Hooks that offload saved tensors may hand them back in another layout.
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def can_repeat(node: Any) -> bool:
    """Whether an autograd node is a norm + ReLU whose output follows from what it saved."""
    return (
        getattr(node, "_forward_cls", None) is BatchNormFunction
        and node.options.relu
        and node.options.batch_statistics
        and not (node.adds or node.options.max_pool)
    )


def repeated_output(node: Any) -> Tensor:
    x, _, weight, bias, _, mask = saved(node)
    with torch.no_grad():
        y: Tensor = node.backend.batch_norm_forward(x, None, weight, bias, None, node.options, None, mask)[0]
    return y


def needs_stock_operators(ctx: Any, grad: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated, or is given a batch of gradients."""
    if ctx.strides is None:  # torch.compile is tracing it
        return False
    return torch.is_grad_enabled() or not torch._C._has_storage(grad) or is_transforming()


def _stock_batch_norm_gradients(
    ctx: Any,
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    mask: Tensor | None,
) -> tuple[Tensor | None, ...]:
    options, grad = ctx.options, stock.unpadded(grad, mask)
    if y is not None:  # the residual was not kept, but the output tells where the ReLU cut
        grad, options = grad * ~(y <= 0), options._replace(relu=False)

    def layer(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if options.batch_statistics:
            return stock.batch_norm(x, None, weight, bias, None, options, mask)
        # The running values may have moved since the forward pass.
        mean, r, _ = (stock.per_channel(row, x) for row in statistics[0])
        return stock.output((stock.unpadded(x, mask) - mean) * r, x, weight, None, bias, options, mask)

    dx, dweight, dbias = _gradients_through(layer, grad, x, weight, bias)
    return dx, grad if ctx.needs_input_grad[1] else None, dweight, dbias


def _stock_vector_norm_gradients(
    ctx: Any, grad: Tensor, x: Tensor, weight: Tensor | None
) -> list[Tensor | None]:
    def layer(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is not None and ctx.options.whole_sample:  # flat, in the order of a sample's memory
            weight = weight.as_strided(x.shape[1:], x.stride()[1:])
        return stock.vector_norm(x, weight, ctx.options)

    return _gradients_through(layer, grad, x, weight)


def _gradients_through(layer: Apply, grad: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    """Run `layer` again under autograd, for the gradient of each input that requires one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep each derivative partial, even where one input was computed from another.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        y = layer(*views)
    needed = {place: view for place, view in enumerate(views) if view is not None and view.requires_grad}
    found = torch.autograd.grad(y, [*needed.values()], grad, create_graph=create_graph) if needed else ()
    gradients = dict(zip(needed, found, strict=True))
    return [gradients.get(place) for place in range(len(inputs))]
