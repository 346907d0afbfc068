"""Follows the values through a model, to see how large they get and where two precisions part."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import Limit, LimitKind
from normlab.diagnosis.measuring.casting import own_tensors
from normlab.diagnosis.measuring.copies import device_of, private_randomness
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import tensors_in

_VALUES_COMPARED = 2**13
# Attention masks hold such values on purpose, and other ones in each precision.
_MASKED = -1e9


@dataclass(frozen=True)
class Values:
    """The first tensor that a module took or gave."""

    module: str
    """The one whose code made them: for an input, the caller."""
    previous: str | None
    """The last layer with weights that had returned by then."""
    is_combined: bool
    """Whether the module had called layers itself, as a block does before it adds their outputs."""
    largest: float
    is_finite: bool
    is_mask: bool
    excerpt: Tensor

    def strays_from(self, exact: "Values", tolerance: float) -> bool:
        if exact.is_mask or not exact.is_finite or self.excerpt.shape != exact.excerpt.shape:
            return False
        error = (self.excerpt - exact.excerpt).norm()
        return not self.is_finite or bool(error > tolerance * exact.excerpt.norm())


@dataclass
class Trace:
    values: dict[tuple[str, str, int], Values] = field(default_factory=dict)
    """By module, "input" or "output", and call, in the order in which they were made."""
    error: Exception | None = None
    running: list[str] = field(default_factory=list)
    """The modules that had not returned when the error came, the innermost last."""

    def largest_input(self, module: str) -> float:
        return max(
            (each.largest for key, each in self.values.items() if key[:2] == (module, "input")), default=0
        )


def trace(model: nn.Module, run: Callable[[nn.Module], Any]) -> Trace:
    found, calls, layers = Trace(), Counter[tuple[str, str]](), list[str]()
    entered_at: list[int] = []

    def note(name: str, side: str, nested: Any) -> None:
        x = next((each for each in tensors_in(nested) if each.is_floating_point() and each.numel()), None)
        if x is not None and not x.is_nested and x.layout == torch.strided:
            has_called = bool(entered_at) and len(layers) > entered_at[-1]
            maker = found.running[-1] if found.running else ""
            found.values[name, side, calls[name, side]] = _values(
                maker, layers[-1] if layers else None, has_called, x
            )
        calls[name, side] += 1

    def enter(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        note(name, "input", (args, kwargs))
        found.running.append(name)
        entered_at.append(len(layers))

    def leave(name: str, module: nn.Module, _arguments: object, output: Any) -> None:
        note(name, "output", output)
        found.running.pop()
        if entered_at.pop() == len(layers) and any(True for _ in module.parameters()):
            layers.append(name)

    with ExitStack() as hooks, private_randomness(device_of(model)):
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                before = module.register_forward_pre_hook(
                    partial(enter, name), with_kwargs=True, prepend=True
                )
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        try:
            run(model)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            found.error = error.with_traceback(None)
    return found


def _values(module: str, previous: str | None, is_combined: bool, x: Tensor) -> Values:
    flat = x.detach().flatten()
    lowest, highest = map(float, flat.aminmax())
    # An odd stride visits every channel of the usual widths.
    excerpt = flat[:: len(flat) // _VALUES_COMPARED | 1].to(torch.float32, copy=True)
    is_finite = math.isfinite(lowest) and math.isfinite(highest)
    return Values(module, previous, is_combined, max(-lowest, highest), is_finite, lowest <= _MASKED, excerpt)


@dataclass(frozen=True)
class Fault:
    limit: Limit
    previous: str | None = None
    is_mismatch: bool = False
    """Whether an operation refused tensors of two types."""


def first_fault(
    model: nn.Module,
    norms: Mapping[str, Norm],
    exact: Trace,
    narrow: Trace,
    dtype: torch.dtype,
    tolerance: float,
) -> Fault | None:
    """Where the narrow type first strays from float32, and why. `model` is in float32."""
    for key, values in narrow.values.items():
        if key in exact.values and values.strays_from(exact.values[key], tolerance):
            name, stored = values.module, largest_tensor(values.module, model.get_submodule(values.module))
            if stored and stored.value > torch.finfo(dtype).max:
                return Fault(stored)
            kind, value = _reason(
                norms.get(name), values, exact.values[key], exact.largest_input(name), dtype
            )
            return Fault(Limit(layer=name, kind=kind, value=value), values.previous)
    if narrow.error is None:
        return None
    message = str(narrow.error).partition("\n")[0]
    limit = Limit(layer=narrow.running[-1] if narrow.running else "", kind="error", value=0, error=message)
    return Fault(limit, is_mismatch="without overflow" not in message and "not implemented" not in message)


def largest_tensor(name: str, module: nn.Module) -> Limit | None:
    """Among its own weights and buffers."""
    ranges = {key: [*map(float, each.aminmax())] for key, each in own_tensors(module).items() if each.numel()}
    sizes = {key: max(-lowest, highest) for key, (lowest, highest) in ranges.items() if lowest > _MASKED}
    if not sizes:
        return None
    key = max(sizes, key=sizes.__getitem__)
    return Limit(layer=name, kind="running_variance" if key == "running_var" else "weights", value=sizes[key])


def _reason(
    norm: Norm | None, narrow: Values, exact: Values, largest_input: float, dtype: torch.dtype
) -> tuple[LimitKind, float]:
    limits, square = torch.finfo(dtype), largest_input**2
    if exact.largest > limits.max:
        return "stream" if exact.is_combined else "output", exact.largest
    if norm and not norm.has_running_statistics:
        if square > limits.max:
            return "squares", square
        if norm.eps and not torch.tensor(norm.eps, dtype=dtype):
            return "eps", norm.eps
        if square < limits.smallest_normal:
            return "underflow", square
        if square * norm.channels > limits.max:
            return "sum_of_squares", square
    if 0 < exact.largest < limits.smallest_normal:
        return "underflow", exact.largest
    if not narrow.is_finite:
        return "inside", largest_input
    return "rounding", float((narrow.excerpt - exact.excerpt).norm() / exact.excerpt.norm())
