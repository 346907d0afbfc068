"""Recognizes other libraries' layer norms and RMS norms by what they compute, and puts them on our kernels.

A recognized layer gets a subclass of its own class, under the same name. Any call that is unlike the ones
that were probed goes to the original `forward`.
"""

import contextlib
import copy
import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from normlab_kernels import functional
from normlab_kernels.backend import RowNormOptions
from normlab_kernels.modes import is_eager

_NAMED_AS_NORM = re.compile("(layer|rms)_?norm", re.IGNORECASE)
_RANKS = (2, 3, 4, 5)
_USUAL_EPS = (1e-5, 1e-6)  # for a layer that keeps its own in no attribute
_ROWS = 24  # in a probe. Their sizes go from 1e-9 to 1e3, which shows eps and any clamp.


class Formula(NamedTuple):
    """(offset + weight)·h + bias, with h over one dimension."""

    weight: str | None  # the parameters' names
    bias: str | None
    width: int
    dimension: int  # −1, or 1 for the channels of images
    centred: bool
    offset: int  # 1 in Gemma
    eps: str | float  # the attribute that holds it, or its value
    ranks: tuple[int, ...] = ()  # of the inputs for which it holds
    keeps_strides: bool = False
    takes_halves: bool = False
    rounds_before_weight: bool = False


def is_named_as_norm(layer: nn.Module) -> bool:
    if layer._modules or type(layer).__module__.startswith("normlab_kernels."):
        return False
    return any(_NAMED_AS_NORM.search(cls.__name__) for cls in type(layer).__mro__)


def is_adopted(layer: nn.Module) -> bool:
    return "_normlab_formula" in vars(type(layer))


def adopt(layer: nn.Module, formula: Formula) -> None:
    original: Any = type(layer)
    layer.__class__ = _subclass(original, formula)


def release(layer: nn.Module) -> None:
    layer.__class__ = type(layer).__bases__[0]


def formula_of(layer: nn.Module) -> Formula | None:
    """What the layer computes, in both modes and with its gradients, if a kernel of ours can compute it."""
    if not _can_be_probed(layer):
        return None
    with probing():
        stand_in = stand_in_for(layer, torch.float32)
        for (dimension, width), formulas in itertools.groupby(
            _guesses(layer), lambda f: (f.dimension, f.width)
        ):
            probes = {rank: _probe(stand_in, rank, dimension, width) for rank in _RANKS}
            for formula in formulas:
                ranks = tuple(rank for rank, probe in probes.items() if _explains(formula, stand_in, probe))
                if any(rank > 2 for rank in ranks) or (ranks and probes[3] is None):
                    return _with_details(formula._replace(ranks=ranks), layer, stand_in)
    return None


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """The same random numbers each time, on the CPU and with gradients, whatever the caller has set."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _can_be_probed(layer: nn.Module) -> bool:
    cls = type(layer)
    if cls.__module__.startswith(("torch.", "normlab_kernels.")) or layer._modules or list(layer.buffers()):
        return False
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return False
    parameters = list(layer.parameters())
    if "forward" in vars(layer) or len(parameters) > 2 or any(map(is_lazy, parameters)):
        return False
    if not parameters:
        return is_named_as_norm(layer)
    return parameters[0].dim() == 1 and parameters[0].shape == parameters[-1].shape


def _guesses(layer: nn.Module) -> Iterator[Formula]:
    parameters = dict(layer.named_parameters())
    weight, bias, *_ = (*sorted(parameters, key=lambda name: name in ("bias", "beta")), None, None)
    shape = parameters[weight].shape if weight else getattr(layer, "normalized_shape", ())
    width = shape[0] if isinstance(shape, tuple | list) and len(shape) == 1 else 0
    held: list[str | float] = [
        name for name, value in vars(layer).items() if "eps" in name and isinstance(value, float)
    ]
    for dimension, centred, offset, eps in itertools.product(
        (-1, 1), (False, True), (0, 1), held or [*_USUAL_EPS]
    ):
        if weight or not offset:
            yield Formula(weight, bias, width, dimension, centred, offset, eps)


def stand_in_for(layer: nn.Module, dtype: torch.dtype) -> nn.Module:
    """The layer with random tensors on the CPU. As they start, they would hide what is done with them."""
    stand_in = copy.copy(layer)
    stand_in._parameters = {
        name: None if each is None else nn.Parameter(torch.randn(each.shape, dtype=dtype))
        for name, each in layer._parameters.items()
    }
    stand_in._buffers = {
        name: None if each is None else torch.rand(each.shape).add(0.5).to(dtype)
        for name, each in layer._buffers.items()
    }
    return stand_in


def _input(rank: int, dimension: int, width: int) -> Tensor:
    rows = (torch.randn(_ROWS, width or 37, dtype=torch.float32) + 0.5) * torch.logspace(-9, 3, _ROWS)[
        :, None
    ]
    leading = {2: (24,), 3: (4, 6), 4: (2, 3, 4), 5: (2, 3, 2, 2)}[rank]
    return rows.float().view(*leading, -1).movedim(-1, dimension)


def answer(stand_in: nn.Module, x: Tensor) -> Tensor | None:
    """None if the layer does not take such an input, or answers with another kind of thing."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        y = stand_in.forward(x)
        if isinstance(y, Tensor) and (y.shape, y.dtype) == (x.shape, x.dtype):
            return y
    return None


def _probe(stand_in: nn.Module, rank: int, dimension: int, width: int) -> list[Tensor] | None:
    """An input and a gradient, followed by all that the layer makes of them."""
    x = _input(rank, dimension, width).requires_grad_()
    grad, y = torch.randn_like(x), answer(stand_in.train(), x)
    again = answer(stand_in.eval(), x)
    if y is None or again is None or not (y.requires_grad and torch.equal(y, again)):
        return None
    return [x, grad, y, *torch.autograd.grad(y, [x, *stand_in.parameters()], grad, materialize_grads=True)]


def _explains(formula: Formula, stand_in: nn.Module, probe: list[Tensor] | None) -> bool:
    if probe is None:
        return False
    x, grad, y, dx, *others = probe
    expected = _computed(formula, stand_in, x)
    if not torch.allclose(y, expected, rtol=1e-4, atol=1e-5):
        return False
    expected_dx, *expected_others = torch.autograd.grad(expected, [x, *stand_in.parameters()], grad)
    size = expected_dx.abs().amax(formula.dimension, keepdim=True)
    return bool(((dx - expected_dx).abs() <= 1e-3 * size).all()) and all(
        torch.allclose(*pair, rtol=1e-3, atol=1e-3) for pair in zip(others, expected_others, strict=True)
    )


def _computed(formula: Formula, layer: nn.Module, x: Tensor) -> Tensor:
    rows = x.movedim(formula.dimension, -1).double()
    rows = rows - rows.mean(-1, keepdim=True) if formula.centred else rows
    y = rows * (rows.square().mean(-1, keepdim=True) + eps_of(formula, layer)).rsqrt()
    y = y.to(x.dtype).double() if formula.rounds_before_weight else y
    y = y * (getattr(layer, formula.weight).double() + formula.offset) if formula.weight else y
    y = y + getattr(layer, formula.bias) if formula.bias else y
    return y.to(x.dtype).movedim(-1, formula.dimension)


@torch.no_grad()
def _with_details(formula: Formula, layer: nn.Module, stand_in: nn.Module) -> Formula:
    """Adds what the layer does with strides, and where it rounds half precision."""
    x = _input(formula.ranks[-1], formula.dimension, formula.width)
    transposed = answer(stand_in, x.transpose(0, 1)) if formula.dimension == -1 and x.dim() > 2 else None
    formula = formula._replace(keeps_strides=transposed is not None and not transposed.is_contiguous())
    halved, x = stand_in_for(layer, torch.bfloat16), x.bfloat16()
    if (y := answer(halved, x)) is not None:
        for rounds in (False, True):
            guess = formula._replace(takes_halves=True, rounds_before_weight=rounds)
            if (y == _computed(guess, halved, x)).float().mean() > 0.95:
                return guess
    return formula


def eps_of(formula: Formula, layer: nn.Module) -> float:
    return float(vars(layer)[formula.eps]) if isinstance(formula.eps, str) else formula.eps


def _on_kernels(layer: nn.Module, formula: Formula, x: Tensor) -> Tensor | None:
    """None where the call is unlike the probes."""
    if not is_eager(x) or x.dim() not in formula.ranks:
        return None
    if x.dtype is not torch.float32 and not (
        formula.takes_halves
        and x.dtype in (torch.bfloat16, torch.float16)
        and not (x.is_cuda and functional.autocast_widens(x))
    ):
        return None
    rows = x if formula.dimension == -1 else x.movedim(1, -1)
    if not rows.is_contiguous():
        if formula.dimension == 1 or (formula.centred and formula.keeps_strides):
            return None
        rows = rows if formula.keeps_strides else rows.contiguous()
    shape = (rows.shape[-1],)
    weight: Tensor | None
    try:
        weight = layer._parameters[formula.weight] if formula.weight else None
        bias = layer._parameters[formula.bias] if formula.bias else None
    except KeyError:  # pruning has moved one
        return None
    for each in (weight, bias):
        if each is not None and not (is_eager(each) and each.dtype is x.dtype and each.shape == shape):
            return None
    if weight is None and formula.width not in (0, *shape):
        return None
    if weight is not None and formula.offset:
        weight = weight.float() + formula.offset
    options = RowNormOptions(shape[0], eps_of(formula, layer), formula.centred, formula.rounds_before_weight)
    y = functional.row_norm(rows, None, weight, bias, shape, options)[0]
    return y if formula.dimension == -1 else y.movedim(-1, 1)


@functools.cache
def _subclass(original: Any, formula: Formula) -> type:
    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (y := _on_kernels(self, formula, args[0])) is not None:
            return y
        return original.forward(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_adopted_layer, (original, tuple(formula)), self.__getstate__()

    def __prepare_scriptable__(self: nn.Module) -> nn.Module:
        released = copy.copy(self)
        release(released)
        return released

    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {each.__name__: each for each in (__reduce_ex__, __prepare_scriptable__)}
    return type(
        original.__name__, (original,), members | methods | {"forward": forward, "_normlab_formula": formula}
    )


def _new_adopted_layer(original: Any, formula: tuple[Any, ...]) -> Any:
    """Pickles refer to this function by name."""
    return object.__new__(_subclass(original, Formula(*formula)))
