"""Copies of a model to experiment on, and hooks that watch or change what its norms are given."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.rebinding import Rebinder

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_PLAIN = (nn.Module, int, float, str, set, type(None))
# Large, and no forward pass changes them.
_SHARED = (Dataset, DataLoader, torch.optim.Optimizer)


def light_copy(model: nn.Module) -> nn.Module:
    """An eval-mode copy with its own buffers. It shares the parameters, which a forward pass only reads."""
    own = {each for module in model.modules() if overrides_train(module) for each in module.parameters()}
    return copy_of(model, sharing=(each for each in model.parameters() if each not in own))


def overrides_train(module: nn.Module) -> bool:
    """Such a method may write to the weights, as LoRA's does. Those of the large libraries do not."""
    methods = (type(module).train, type(module).eval)
    return not all(each.__module__.startswith(("torch.", "transformers.")) for each in methods)


def copy_of(model: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """In eval mode. What refuses to be copied, such as a lock or a logger's file, is shared."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    parts = {id(part): part for part in (*model.modules(), *model.parameters(), *model.buffers())}
    for value in (value for module in model.modules() for value in _attributes(module)):
        if isinstance(value, Tensor):
            if not value.is_leaf:  # `weight_norm` leaves one, and deepcopy refuses it.
                memo[id(value)] = value.detach().clone()
        elif isinstance(value, _SHARED) or not (isinstance(value, _PLAIN) or _can_be_copied(value, parts)):
            memo[id(value)] = value
    copied = copy.deepcopy(model, memo)
    rebinder = Rebinder({key: memo[key] for key in parts if key in memo})
    for module in copied.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            rebinder.rebind_attributes(module)
    copied.eval()  # An override of `train` need not return the module.
    return copied


def _attributes(module: nn.Module) -> Iterator[object]:
    """Those that a copy takes, with the items of its dicts and lists, among which are its hooks."""
    state = vars(module)
    with suppress(RuntimeError):  # A parametrized module refuses.
        state = own if isinstance(own := module.__getstate__(), dict) else state
    for value in state.values():
        yield from (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        )


def _can_be_copied(value: object, parts: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(parts))
    except Exception:
        return False
    return True


def on_input(module: nn.Module, change: Callable[[nn.Module, Tensor], Tensor | None]) -> RemovableHandle:
    """Shows `change` the module's input just before it runs. A tensor that it returns takes its place."""
    return module.register_forward_pre_hook(_InputHook(change), with_kwargs=True)


class _InputHook:
    """A class, so that a model that keeps the hook can be pickled."""

    def __init__(self, change: Callable[[nn.Module, Tensor], Tensor | None]) -> None:
        self._change = change

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        key = None if args else next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        x = args[0] if key is None else kwargs[key]
        changed = self._change(module, _without_padding(x, kwargs.get("mask")))
        if changed is None:
            return None
        return ((changed, *args[1:]), kwargs) if key is None else (args, kwargs | {key: changed})


def _without_padding(x: Tensor, mask: object) -> Tensor:
    """A masked norm ignores the padding. So that moments do too, it becomes each channel's mean ± std."""
    if not isinstance(mask, Tensor) or mask.shape != (*x.shape[:1], *x.shape[2:]) or not mask.any():
        return x
    real, rows = mask.bool(), x.movedim(1, -1)
    std, mean = torch.std_mean(rows[real].float(), 0, correction=0)
    signs = (~real).flatten().cumsum(0).view(real.shape) % 2 * 2 - 1
    return rows.where(real[..., None], (mean + signs[..., None] * std).to(x.dtype)).movedim(-1, 1)


@contextmanager
def watching_inputs(norms: Iterable[Norm], observe: Callable[[Norm, Tensor], object]) -> Iterator[None]:
    """Shows each layer's input to `observe` before the layer runs, with its channels in dimension 1."""

    def show(norm: Norm, _: nn.Module, x: Tensor) -> None:
        if x.numel():
            channels_last = norm.has_running_statistics and norm.channel_dim(x) != 1
            observe(norm, x.detach().movedim(-1, 1) if channels_last else x.detach())

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(on_input(norm.module, partial(show, norm)))
        yield


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@contextmanager
def private_randomness(device: torch.device, draw: int = 0) -> Iterator[None]:
    """What the block draws is drawn again after it, from PyTorch's, NumPy's and Python's generators.

    Blocks with another `draw` get other numbers.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            for _ in range(draw):
                torch.rand(7), torch.rand(7, device=device), random.random(), np.random.rand()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class WithoutDropout(TorchFunctionMode):
    """Switches off every call of dropout, also those that no module's mode reaches."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and args:
            return args[0]
        if name == "scaled_dot_product_attention":
            # Its fifth argument is dropout_p.
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})
            )
        return func(*args, **kwargs)
