"""The back end that torch.compile sees: custom operators, which call the real one when they run.

Eager calls do not come this way, since the dispatcher would take longer than a small kernel.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from normlab_kernels.backend import (
    BatchNormOptions,
    Control,
    Gradients,
    OnlineOptions,
    Running,
    VectorNormOptions,
)
from normlab_kernels.dispatch import backend_for
from normlab_kernels.geometry import laid_out_like
from normlab_kernels.modes import is_recomputing
from normlab_kernels.reference.precision import statistics_dtype


def batch_norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running | None,
    options: BatchNormOptions,
    moments: None = None,
    mask: None = None,
) -> tuple[Tensor, Tensor]:
    y, statistics = _batch_norm_forward(x, residual, weight, bias, *(running or (None,) * 3), *options)
    return y, statistics


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: BatchNormOptions,
    sums: None = None,
    mask: None = None,
) -> Gradients:
    return _unpacked(_batch_norm_backward(grad, x, y, weight, bias, statistics, *options), y)


def online_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, running: Running, options: OnlineOptions
) -> tuple[Tensor, Tensor]:
    y, statistics = _online_forward(x, residual, weight, bias, *running, *options)
    return y, statistics


def online_backward(
    grad: Tensor,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    control: Control | None,
    options: OnlineOptions,
) -> Gradients:
    return _unpacked(
        _online_backward(grad, x, y, weight, bias, statistics, *(control or (None,) * 2), *options), y
    )


def vector_norm_forward(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    y: Tensor = _vector_norm_forward(x, weight, *options)
    return y


def vector_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, options: VectorNormOptions
) -> tuple[Tensor, Tensor | None]:
    results = _vector_norm_backward(grad, x, weight, *options)
    return results[0], None if weight is None else results[1]


# An operator takes flat arguments, and cannot return None.
_BATCH_NORM = (
    "float eps, float? momentum, bool relu, bool batch_statistics, SymInt groups, int correction, "
    "int running_correction, bool max_pool, bool silu, int group_channels"
)
_ONLINE = "float eps, float momentum, bool relu, bool track_variance"
_VECTOR_NORM = "Tensor x, Tensor? weight, float p, float eps, bool whole_sample"
_FORWARD = (
    "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, "
    "Tensor(a!)? mean, Tensor(b!)? var, Tensor(c!)? batches"
)
_BACKWARD = "Tensor grad, Tensor x, Tensor? y, Tensor? weight, Tensor? bias, Tensor statistics"
_CONTROL = "Tensor(a!)? scale, Tensor(b!)? shift"


_RUNNING = ("mean", "var", "batches")

_Operator = Callable[..., Any]


def _operator(
    arguments: str, results: int, fake: _Operator, mutates: tuple[str, ...] = ()
) -> Callable[[_Operator], _Operator]:
    def define(function: _Operator) -> _Operator:
        name, schema = (
            f"normlab::{function.__name__.lstrip('_')}",
            f"({arguments}) -> ({', '.join(['Tensor'] * results)})",
        )
        operator = torch.library.custom_op(name, function, mutates_args=mutates, schema=schema)
        operator.register_fake(fake)
        return operator

    return define


def _fake_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options = BatchNormOptions(*rest[6:])
    statistics = x.new_empty((options.groups, 3, x.shape[1]), dtype=statistics_dtype(x))
    return torch.empty_like(x), statistics


def _fake_online(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), x.new_empty((x.shape[0], 2, x.shape[1]), dtype=statistics_dtype(x))


def _fake_gradients(grad: Tensor, x: Tensor, y: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    vectors = [x.new_empty(x.shape[1], dtype=statistics_dtype(x)) for _ in range(2)]
    return _packed((torch.empty_like(x), None if y is None else torch.empty_like(x), *vectors), x)


def _fake_vector_gradients(grad: Tensor, x: Tensor, weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    return _packed((torch.empty_like(x), None if weight is None else torch.empty_like(weight)), x)


@_operator(f"{_FORWARD}, {_BATCH_NORM}", 2, _fake_batch_norm, _RUNNING)
def _batch_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Any, bias: Any, *rest: Any
) -> tuple[Tensor, ...]:
    residual = None if residual is None else laid_out_like(residual, x)
    running, options = None if rest[0] is None else Running(*rest[:3]), BatchNormOptions(*rest[3:])
    if options.batch_statistics and is_recomputing():
        running = None
    return backend_for(x).batch_norm_forward(x, residual, weight, bias, running, options)


@_operator(f"{_BACKWARD}, {_BATCH_NORM}", 4, _fake_gradients)
def _batch_norm_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (y, weight, bias, statistics), options = rest[:4], BatchNormOptions(*rest[4:])
    grad = laid_out_like(grad, x)
    return _packed(backend_for(x).batch_norm_backward(grad, x, y, weight, bias, statistics, options), x)


@_operator(f"{_FORWARD}, {_ONLINE}", 2, _fake_online, _RUNNING)
def _online_forward(
    x: Tensor, residual: Tensor | None, weight: Any, bias: Any, *rest: Any
) -> tuple[Tensor, ...]:
    residual = None if residual is None else laid_out_like(residual, x)
    running, options = Running(*rest[:3]), OnlineOptions(*rest[3:])
    return backend_for(x).online_forward(x, residual, weight, bias, running, options)


@_operator(f"{_BACKWARD}, {_CONTROL}, {_ONLINE}", 4, _fake_gradients, ("scale", "shift"))
def _online_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (y, weight, bias, statistics, scale, shift), options = rest[:6], OnlineOptions(*rest[6:])
    grad, control = laid_out_like(grad, x), None if scale is None else Control(scale, shift)
    return _packed(backend_for(x).online_backward(grad, x, y, weight, bias, statistics, control, options), x)


@_operator(_VECTOR_NORM, 1, lambda x, *_: torch.empty_like(x))
def _vector_norm_forward(x: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    return backend_for(x).vector_norm_forward(x, weight, VectorNormOptions(*options))


@_operator(f"Tensor grad, {_VECTOR_NORM}", 2, _fake_vector_gradients)
def _vector_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    results = backend_for(x).vector_norm_backward(
        laid_out_like(grad, x), x, weight, VectorNormOptions(*options)
    )
    return _packed(results, x)


def _packed(results: Iterable[Tensor | None], x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if tensor is None else tensor for tensor in results)


def _unpacked(results: tuple[Tensor, ...], y: Tensor | None) -> Gradients:
    return Gradients(results[0], None if y is None else results[1], results[2], results[3])
