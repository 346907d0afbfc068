"""Recognizes what PyTorch is doing around a layer's call: exporting, transforming, recomputing, tracing."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch.autograd import forward_ad


def is_exporting() -> bool:
    """Whether the layers are being recorded as stock operators, to run without this package."""
    # In PyTorch 2.11, torch.compile takes `torch.compiler.is_exporting()` to be true, whatever its flag says.
    return torch.compiler._is_exporting_flag or torch._C._get_tracing_state() is not None


def is_transforming() -> bool:
    """Whether `torch.func` or forward mode is on. Their tensors carry more than a kernel can read."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(x: Tensor) -> bool:
    """Whether x is an ordinary tensor, and nothing is recording or transforming what is done with it."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in _ORDINARY
        or x.is_nested
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


_ORDINARY = (Tensor, nn.Parameter)


def is_recomputing() -> bool:
    """Whether `torch.utils.checkpoint` is repeating a forward pass that has run once already.

    PyTorch keeps no flag for it, and a hook may run a new forward pass during a backward pass. So this looks
    for checkpointing's own code on the stack, between here and the autograd engine.
    """
    if torch._C._current_graph_task_id() == -1:
        return False
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_globals is vars(torch.utils.checkpoint) and frame.f_code.co_name in _RECOMPUTING:
            return True
        frame = frame.f_back
    return False


_RECOMPUTING = ("recompute_fn", "backward")  # without and with use_reentrant


class FxLeaf(nn.Module):
    """`torch.fx` records a call to this module as one node, as it does for those of `torch.nn`."""

    if not TYPE_CHECKING:
        # Not in `forward`: hooks would then run on the proxies, and once more in the traced model.
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            for value in args or kwargs.values():
                if isinstance(value, fx.Proxy):
                    return _record_call(value.tracer, self, args, kwargs)
            return super().__call__(*args, **kwargs)


def _record_call(tracer: fx.Tracer, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def record(*args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)

    return tracer.call_module(module, record, args, kwargs)
