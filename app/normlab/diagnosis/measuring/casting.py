"""Edits that change a model's precision, as a whole or with a few layers kept in float32."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measuring.copies import Arguments, device_of
from normlab.diagnosis.measuring.edits import mark
from normlab.diagnosis.measuring.splits import map_leaves

Kept = Mapping[str, bool]
"""The modules that stay in float32, each with whether its output is cast back."""


def main_dtype(model: nn.Module) -> torch.dtype:
    """That of most of its weights."""
    sizes = Counter[torch.dtype]()
    for tensor in list(model.parameters()) or model.buffers():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return next((dtype for dtype, size in sizes.most_common(1) if size), torch.float32)


def cast_floats(nested: Any, dtype: torch.dtype) -> Any:
    return map_leaves(
        lambda leaf: leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf, nested
    )


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return {key: tensor for key, tensor in named if tensor.is_floating_point()}


def is_within(name: str, kept: Kept) -> bool:
    return any(not outer or name == outer or name.startswith(f"{outer}.") for outer in kept)


def widen(model: nn.Module) -> None:
    _cast(model, lambda _name, _key: torch.float32)


def narrow(
    dtype: torch.dtype, own: Mapping[tuple[str, str], torch.dtype], kept: Kept, model: nn.Module
) -> None:
    """Of a model in float32. `own` has the types that its tensors came with, by module and key.

    A kept layer's output stays in float32 until a layer with weights takes it, so it may pass what the
    narrow type holds, and so may a residual stream that it is added to.
    """
    _cast(model, lambda name, key: torch.float32 if is_within(name, kept) else own.get((name, key), dtype))
    if not kept:
        return
    for name, module in model.named_modules():
        is_layer = not any(module.children()) or isinstance(module, nn.MultiheadAttention)
        if name in kept:
            module.register_forward_pre_hook(_to_float32, with_kwargs=True)
        elif is_layer and own_tensors(module) and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(_to_own_dtype, with_kwargs=True)
        if kept.get(name):
            # A buffer, so that it follows any later cast of the model.
            module.register_buffer("output_like", torch.zeros((), dtype=dtype, device=device_of(model)))
            module.register_forward_hook(_cast_back)
    mark("keeps_layers_in_float32", model)


def _cast(model: nn.Module, dtype_of: Callable[[str, str], torch.dtype]) -> None:
    """Into new tensors: `Module.to` would change the parameters that a copy shares with the original."""
    done: dict[tuple[Tensor, torch.dtype], Tensor] = {}
    for name, module in model.named_modules():
        for key, tensor in own_tensors(module).items():
            if (dtype := dtype_of(name, key)) == tensor.dtype:
                continue
            if (tensor, dtype) not in done:  # Tied weights stay tied.
                cast = tensor.detach().to(dtype)
                is_weight = isinstance(tensor, nn.Parameter)
                done[tensor, dtype] = nn.Parameter(cast, tensor.requires_grad) if is_weight else cast
            setattr(module, key, done[tensor, dtype])


def _to_float32(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return cast_floats(args, torch.float32), cast_floats(kwargs, torch.float32)


def _to_own_dtype(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    weight = next(module.parameters(), None)
    if weight is None:  # Such as rotary embeddings, which take the type of their input.
        return args, kwargs
    return cast_floats(args, weight.dtype), cast_floats(kwargs, weight.dtype)


def _cast_back(module: nn.Module, _arguments: object, output: Any) -> Any:
    return cast_floats(output, module.get_buffer("output_like").dtype)
