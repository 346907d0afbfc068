"""Runs an architecture on tensors without values, to learn its layers and their shapes at any image size."""

import copy
import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normlab.errors import Fault, Invalid
from normlab.pretrained import modules
from normlab.pretrained.child import OUTCOME
from normlab.pretrained.description import ModelOptions
from normlab.spec.architecture import PERIOD, Architecture, TracedLayer, is_under
from normlab.spec.base import Shape, nearest

_SMALLEST = 8
_KEEP_SHAPES = {"batch_norm", "layer_norm", "group_norm", "relu", "silu", "gelu", "hardswish", "hardsigmoid"}
_COARSE_SIZES = range(16, 513, 16)
_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_TYPES: dict[type, str] = {
    nn.Conv2d: "conv",
    nn.Linear: "linear",
    **dict.fromkeys(modules.BATCH_NORMS, "batch_norm"),
}

Trace = dict[str, tuple[Shape, Shape]]
"""Each layer's input and output for one sample, in the order of their first calls."""


class _KeepingShapes(TorchFunctionMode):
    """Skips the functions that keep their input's shape. Without values they run in Python, and slowly."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_skipped = getattr(func, "__name__", "") in _KEEP_SHAPES
        return args[0] if is_skipped else func(*args, **kwargs or {})


def trace_architecture(options: ModelOptions) -> Architecture:
    model = _create(options)
    config = model.pretrained_cfg
    own_size, heads = config["input_size"][-1], _as_list(config["classifier"])
    try:
        own = _trace(model, own_size, own_size)
    except Exception as error:
        raise Invalid.at(
            "architecture", f"does not run on RGB images of {own_size} pixels: {error}"
        ) from None
    traces, is_periodic = _trace_sizes(model, own_size, own)

    # Many layers have the same shape at every size, so each such series is stored once.
    series: dict[tuple[Shape, ...], int] = {}
    layers = []
    for name in _up_to_heads(own, heads):
        inputs, outputs = zip(*(trace[name] for trace in traces.values()), strict=True)
        indices = (series.setdefault(each, len(series)) for each in (inputs, outputs))
        layers.append(_describe(model, name, name in heads, *indices))
    state = model.state_dict()
    return Architecture(
        name=options.architecture,
        image_size=own_size,
        mean=options.mean or config["mean"],
        std=options.std or config["std"],
        tensors={key: tensor.shape for key, tensor in state.items() if not is_under(key, heads)},
        layers=layers,
        shapes={size: [each[index] for each in series] for index, size in enumerate(traces)},
        is_periodic=is_periodic,
    )


def _create(options: ModelOptions) -> Any:
    name = options.architecture.partition(".")[0]
    if not timm.is_model(name):
        guess = nearest(name, timm.list_models())
        remedy = f"did you mean '{guess}'?" if guess else "timm.list_models() names them all"
        raise Invalid.at("architecture", f"timm {timm.__version__} has no '{name}'; {remedy}")
    try:
        with torch.device("meta"):
            return modules.create(options.architecture, options.image_size, outputs=1).eval()
    except Exception as error:
        raise Invalid.at("architecture", f"timm cannot build it: {error}") from None


def _trace_sizes(model: Any, own_size: int, own: Trace) -> tuple[dict[int, Trace], bool]:
    """The traces of the sizes that work, and whether the shapes at any larger size follow from them."""

    def traced(sizes: Iterable[int]) -> dict[int, Trace]:
        found = {}
        for size in sizes:
            with suppress(Exception):  # Each architecture has its own way of refusing a size.
                if (trace := _trace(model, own_size, size)).keys() == own.keys():
                    found[size] = trace
        return found

    if not modules.has_fixed_size(model):
        # Some networks shrink their images so much that they need a large one.
        first = next((size for size in range(PERIOD, own_size + 1, PERIOD) if traced([size])), own_size)
        steps = traced(first + PERIOD * count for count in (0, 1, 2, 9))
        if len(steps) == 4 and _grows_linearly(steps):
            dense = traced(range(max(first - PERIOD, _SMALLEST), first + PERIOD + 1))
            if all(size in dense for size in range(first, first + PERIOD + 1)):
                return dense, True
    return traced(_COARSE_SIZES) | {own_size: own}, False


def _grows_linearly(traces: dict[int, Trace]) -> bool:
    sides = torch.tensor(
        [
            [side for shapes in trace.values() for shape in shapes for side in shape]
            for trace in traces.values()
        ]
    )
    periods = (torch.tensor(list(traces)) - min(traces)) // PERIOD
    return torch.equal(sides, sides[0] + periods[:, None] * (sides[1] - sides[0]))


@torch.no_grad()
def _trace(model: Any, own_size: int, size: int) -> Trace:
    called: Trace = {}

    def note(name: str, _module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if arguments and all(isinstance(each, Tensor) and each.dim() > 1 for each in (arguments[0], output)):
            called.setdefault(name, (tuple(arguments[0].shape[1:]), tuple(output.shape[1:])))

    with ExitStack() as stack:
        stack.enter_context(torch.device("meta"))
        stack.enter_context(_KeepingShapes())
        if modules.has_fixed_size(model):
            modules.resize(model := copy.deepcopy(model), own_size, size)
        for name, layer in _layers(model):
            stack.enter_context(layer.register_forward_hook(partial(note, name)))
        model(torch.empty(1, 3, size, size))
    owned = {parameter for name in called for parameter in model.get_submodule(name).parameters()}
    loose = {name: tuple(each.shape) or (1,) for name, each in model.named_parameters() if each not in owned}
    return {name: (shape, shape) for name, shape in loose.items()} | called


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The innermost modules that do something. timm puts some norms' activations inside them."""
    for name, child in module.named_children():
        if isinstance(child, modules.BATCH_NORMS + _OTHER_NORMS) or not any(True for _ in child.children()):
            if not isinstance(child, nn.Identity | nn.Sequential) and getattr(child, "p", None) != 0:
                yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _up_to_heads(trace: Trace, heads: list[str]) -> list[str]:
    """What follows a head only reshapes its output, whose width is not known yet."""
    names = list(trace)
    if not (found := [index for index, name in enumerate(names) if name in heads]):
        raise Invalid.at("architecture", "has no classifier that could be replaced")
    return names[: found[-1] + 1]


def _describe(model: nn.Module, name: str, is_head: bool, inputs: int, outputs: int) -> TracedLayer:
    place: dict[str, Any] = {"name": name, "input": inputs, "output": outputs}
    owner, _, attribute = name.rpartition(".")
    layer = getattr(model.get_submodule(owner), attribute)
    if isinstance(layer, nn.Parameter):
        return TracedLayer(**place, type="parameter", role="parameter")
    if type(layer) in modules.BATCH_NORMS:
        return TracedLayer(
            **place, type="batch_norm", role="batch_norm", eps=layer.eps, momentum=layer.momentum
        )
    is_norm = isinstance(layer, _OTHER_NORMS) or hasattr(layer, "running_var")
    return TracedLayer(
        **place,
        type=next((word for kind, word in _TYPES.items() if isinstance(layer, kind)), _in_words(layer)),
        role="head" if is_head else "other_norm" if is_norm else "other",
        parameter_count=sum(parameter.numel() for parameter in layer.parameters()),
        weights_per_output=math.prod(layer.weight.shape[1:])
        if isinstance(layer, nn.Conv2d | nn.Linear)
        else 0,
    )


def _in_words(layer: nn.Module) -> str:
    """`MaxPool2d` is max_pool, and `ReLU` is relu."""
    name = re.sub(r"[123]d", "", type(layer).__name__)
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()


def _as_list(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _answer(request: bytes) -> Architecture | list[Fault]:
    try:
        with redirect_stdout(sys.stderr):
            return trace_architecture(ModelOptions.model_validate_json(request))
    except Invalid as error:
        return error.faults


if __name__ == "__main__":
    sys.stdout.buffer.write(OUTCOME.dump_json(_answer(sys.stdin.buffer.read())))
