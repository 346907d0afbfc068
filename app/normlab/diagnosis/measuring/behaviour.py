"""Tells a norm by what it does: it undoes the scale of its input, by statistics of several values."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

_SAMPLES, _POSITIONS, _USUAL_WIDTH = 3, 5, 32
# So large that no eps matters.
_SCALE = 10.0
_TOLERANCE = 0.02
_WIDEST = 2**16


def norm_type(module: nn.Module) -> str | None:
    """Which norm a module of an unknown class is, if any. A stand-in runs, so the module stays as it is."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)) or not all(map(_is_vector, tensors)):
        return None
    # Some run only on their own device.
    device = next((each.device for each in tensors if not each.is_meta), torch.device("cpu"))
    generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with torch.no_grad(), generators:
        for shape, channel_dim in _layouts(module, tensors):
            with suppress(Exception):  # It takes another shape, or is something else altogether.
                x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device) * _SCALE
                if kind := _type_by_trial(_stand_in(module, device).forward, x, channel_dim):
                    return kind
    return None


def _is_vector(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) <= 1


def _layouts(module: nn.Module, tensors: list[Tensor]) -> Iterator[tuple[tuple[int, ...], int]]:
    """The shapes that it may take, each with the dimension of its channels."""
    settings = (each[-1] if isinstance(each, tuple) and each else each for each in vars(module).values())
    sizes = [each for each in settings if type(each) is int and 1 < each <= _WIDEST]
    width = max((each.numel() for each in tensors), default=0)
    for channels in [width] if width > 1 else [_USUAL_WIDTH, *sizes]:
        positions = _POSITIONS + (channels == _POSITIONS)
        if not tensors:  # It may take any shape, and only an image tells an instance norm from a layer norm.
            yield (_SAMPLES, channels, positions, positions), 1
        yield (_SAMPLES, positions, channels), 2
        yield (_SAMPLES, channels, positions), 1
        yield (_SAMPLES, channels, positions, positions), 1
        yield (_SAMPLES, channels), 1


def _stand_in(module: nn.Module, device: torch.device) -> nn.Module:
    """In train mode and float32, without hooks. Its weights are 1, since real ones may be 0 or sharded."""
    stand_in = object.__new__(type(module))
    nn.Module.__init__(stand_in)
    own = {name: each for name, each in vars(module).items() if name not in {"forward", *vars(stand_in)}}
    vars(stand_in).update(
        {name: each.clone() if isinstance(each, Tensor) else each for name, each in own.items()}
    )
    for name, tensor in (module._parameters | module._buffers).items():
        dtype = None if tensor is None or tensor.is_floating_point() else tensor.dtype
        stand_in._buffers[name] = (
            tensor if tensor is None else torch.ones(tensor.shape, dtype=dtype).to(device)
        )
    stand_in._modules.update({name: _stand_in(child, device) for name, child in module.named_children()})
    return stand_in


def _type_by_trial(function: Callable[[Tensor], Tensor], x: Tensor, channel_dim: int) -> str | None:
    output = function(x.clone())

    def gives_the_same(other: Tensor) -> bool:
        return bool((function(other) - output).norm() < _TOLERANCE * (output - output.mean()).norm())

    if output.shape != x.shape or not gives_the_same(4 * x):
        return None
    nudged = x.clone()
    nudged.view(-1)[0] += 5 * _SCALE
    moved = (function(nudged) - output).abs() > 1e-5
    reach = {dim for dim in range(x.dim()) if moved.movedim(dim, 0)[1:].any()}
    if not reach:
        return None
    if 0 in reach:
        return "batch_norm"
    if not gives_the_same(x + _SCALE):
        return "rms_norm"
    if len(reach) == 1 and (channel_dim in reach or x.dim() == 4):
        return "layer_norm"
    return "group_norm" if channel_dim in reach else "instance_norm"
