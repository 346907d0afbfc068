"""Measures what flows through a model in one training step: each norm's input, and each attention's logits.

Its hooks are on the model only for that step. They read, and change no bit of what the step computes.
"""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from normlab.diagnosis.measuring import attention
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.rules.stability import Activation, Activations

# After this many steps, only the modules in which attention was seen are searched for it.
STEPS_TO_FIND_ATTENTION = 3

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


class Reading:
    """One step's measurements, still on the model's device."""

    def __init__(self, layers: dict[str, dict[Activation, Tensor]]) -> None:
        self._places = [(layer, name) for layer, values in layers.items() for name in values]
        values = [value for each in layers.values() for value in each.values()]
        self.values = torch.stack([value.to(values[0].device, torch.float32) for value in values])

    def named(self, values: Tensor) -> Activations:
        """`values` is its `values`, or a copy of them."""
        layers: Activations = {}
        for (layer, name), value in zip(self._places, values.tolist(), strict=True):
            layers.setdefault(layer, {})[name] = value
        return layers


class ActivationProbe:
    def __init__(self, model: nn.Module, norms: Sequence[Norm]) -> None:
        modules = {
            name: each for name, each in model.named_modules() if not isinstance(each, torch.jit.ScriptModule)
        }
        # A hook in one of these would disable its fast path in eval mode, so it is watched from outside.
        stock = {
            id(part)
            for each in modules.values()
            if isinstance(each, nn.TransformerEncoderLayer)
            for part in each.modules()
        }
        self._norms = [norm for norm in norms if norm.name in modules and id(norm.module) not in stock]
        self._by_weight = {norm.name: norm.module for norm in norms if id(norm.module) in stock}
        self._by_weight |= {
            name: each.out_proj for name, each in modules.items() if isinstance(each, nn.MultiheadAttention)
        }
        others = stock | {id(norm.module) for norm in norms}
        self._scopes = {
            name: each for name, each in modules.items() if id(each) not in others and _may_attend(each)
        }
        self._calls: AbstractContextManager[object] = _Calls(self._see_call)
        self._hooks = ExitStack()
        self._names: dict[int, str] = {}
        self._running: list[tuple[str, bool]] = []
        self._attending: set[str] = set()
        self._layers: dict[str, dict[Activation, Tensor]] = {}
        self._error: Exception | None = None
        self._steps = 0
        self.seconds = 0.0
        """What the host has spent on the latest step's measurements."""

    def start(self) -> None:
        self.stop()
        began, self._layers = time.perf_counter(), {}
        self._names = {
            id(module.weight): name for name, module in self._by_weight.items() if module.weight is not None
        }
        for norm in self._norms:
            hook = _Hook(partial(self._before_norm, norm.name))
            self._hooks.enter_context(norm.module.register_forward_pre_hook(hook))
        for name, module in self._scopes.items():
            self._hooks.enter_context(module.register_forward_pre_hook(_Hook(partial(self._enter, name))))
            self._hooks.enter_context(module.register_forward_hook(_Hook(self._leave), always_call=True))
        self.seconds = time.perf_counter() - began

    def stop(self) -> None:
        self._hooks.close()
        while self._running:  # A KeyboardInterrupt skips the hooks that follow a call.
            self._leave()

    def take(self) -> Reading | None:
        """What it has measured since `start`, in the order in which the layers ran. It raises what failed."""
        layers, self._layers, error, self._error = self._layers, {}, self._error, None
        if error is not None:
            raise error
        if not layers:
            return None
        self._steps += 1
        if self._steps == STEPS_TO_FIND_ATTENTION:
            self._scopes = {name: each for name, each in self._scopes.items() if name in self._attending}
        began, reading = time.perf_counter(), Reading(layers)
        self.seconds += time.perf_counter() - began
        return reading

    def _before_norm(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            self._measure(self._note_input, name, args[0])

    def _enter(self, name: str, module: nn.Module, _: object) -> None:
        opens = (
            torch.is_grad_enabled()
            and not any(opened for _, opened in self._running)
            and _can_be_watched(module)
        )
        self._running.append((name, opens))
        if opens:
            self._calls.__enter__()

    def _leave(self, *_: object) -> None:
        if self._running and self._running.pop()[1]:
            self._calls.__exit__(None, None, None)

    def _see_call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        scope = self._running[-1][0]
        if func is functional.scaled_dot_product_attention:
            self._measure(
                self._note_logit,
                scope,
                args[0] if args else kwargs["query"],
                lambda _: attention.of_dot_product(*args, **kwargs),
            )
        elif func is functional.multi_head_attention_forward:
            arguments = _MULTI_HEAD.bind(*args, **kwargs).arguments
            name = self._names.get(id(arguments["out_proj_weight"]), scope)
            self._measure(
                self._note_logit, name, arguments["query"], lambda _: attention.of_multi_head(arguments)
            )
        elif func is functional.layer_norm and id(kwargs.get("weight")) in self._names:
            self._measure(self._note_input, self._names[id(kwargs["weight"])], args[0])
        elif (
            func in _SOFTMAXES
            and args
            and _is_attention(scope, args[0], args[1] if args[1:] else kwargs.get("dim"))
        ):
            self._measure(self._note_logit, scope, args[0], torch.amax)
        else:
            return
        self._attending.add(scope)

    def _measure(self, note: Callable[..., None], name: str, x: object, *more: object) -> None:
        """Only in a pass that trains. A failure must not end that pass, so it waits for `take`."""
        if not torch.is_grad_enabled() or not _is_plain(x):
            return
        began = time.perf_counter()
        try:
            with torch.no_grad(), torch._C.DisableTorchFunction() if self._running else nullcontext():
                note(name, x, *more)
        except Exception as error:
            self._error = error
        self.seconds += time.perf_counter() - began

    def _note_input(self, name: str, x: Tensor) -> None:
        lowest, highest = torch.aminmax(x)
        values: dict[Activation, Tensor] = {
            "input_rms": _norm(x) / math.sqrt(x.numel()),
            "input_max": torch.maximum(-lowest, highest),
        }
        self._layers[name] = values
        if x.requires_grad:
            self._hooks.enter_context(x.register_hook(partial(self._note_gradient, values)))

    def _note_gradient(self, values: dict[Activation, Tensor], gradient: Tensor | None) -> None:
        began = time.perf_counter()
        if gradient is not None and _is_plain(gradient):
            values["gradient_norm"] = _norm(gradient.detach())
        self.seconds += time.perf_counter() - began

    def _note_logit(self, name: str, x: Tensor, largest: Callable[[Tensor], Tensor]) -> None:
        # Selective checkpointing would keep these products, and hand them out in place of the model's.
        with _disable_current_modes(), torch.autocast(x.device.type, enabled=False):
            logit = largest(x).float()
            values = self._layers.setdefault(name, {})
            values["attention_logit_max"] = logit.maximum(values.get("attention_logit_max", logit))


class _Hook:
    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, pickled or not, gets a hook that does nothing, and needs no normlab."""
        return getattr, (nullcontext, "__exit__")


class _Calls(TorchFunctionMode):
    """Shows `see` each call of a PyTorch function."""

    def __init__(self, see: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_compiling():
            self._see(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _may_attend(module: nn.Module) -> bool:
    """PyTorch's and our own modules attend only through `nn.MultiheadAttention`."""
    if not type(module).__module__.startswith(("torch.", "normlab_")):
        return True
    return any(isinstance(each, nn.MultiheadAttention) for each in module.modules())


def _can_be_watched(module: nn.Module) -> bool:
    """Watching its calls would take a frozen part off its fast path, or recompile a compiled part."""
    return not any(
        (isinstance(each, nn.MultiheadAttention) and not each.training)
        or each._compiled_call_impl is not None
        or "_orig_mod" in each._modules
        for each in module.modules()
    )


def _is_attention(scope: str, x: Tensor, dim: object) -> bool:
    """Whether a softmax is over keys, and not over classes or experts."""
    if x.dim() < 3 or dim not in (-1, x.dim() - 1):
        return False
    return x.shape[-1] == x.shape[-2] or "att" in scope.rpartition(".")[2].lower() or x.dim() == 4


def _is_plain(x: object) -> bool:
    """Not sharded, nested, under `vmap` or in a CUDA graph that is being captured."""
    return (
        type(x) is Tensor
        and x.is_floating_point()
        and not (x.is_nested or x.is_sparse or torch._C._functorch.is_functorch_wrapped_tensor(x))
        and x.numel() > 0
        and not (x.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _norm(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return norm
