"""Running statistics stay in float32 when a model is cast to half precision."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class WideBuffers(nn.Module):
    """In bfloat16, a step of 0.1% would not move a running value at all."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, original in before.items():
            moved = self._buffers[name]
            if original is not None and moved is not None and is_half(moved):
                self._buffers[name] = original.to(moved.device, torch.float32)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        widen_buffers(self)  # assign=True takes over the tensors in their own dtype


def widen_buffers(module: nn.Module) -> None:
    for name, buffer in module._buffers.items():
        if buffer is not None and is_half(buffer):
            module._buffers[name] = buffer.float()


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)
