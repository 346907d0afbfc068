"""PyTorch and the kernels, imported at first use.

A layer's class gives both its shapes and its module. The API needs only the shapes, and never imports torch.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Module", "Tensor", "functional", "kernels", "modules", "nn", "tabular", "torch"]


class LazyModule:
    def __init__(self, name: str) -> None:
        self._load = functools.cache(functools.partial(importlib.import_module, name))

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # `copy`, `inspect` and pytest probe for such names.
            raise AttributeError(attribute)
        return getattr(self._load(), attribute)


if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.nn import Module, functional

    import normlab_kernels as kernels
    from normlab.spec import modules
    from normlab.spec.modules import tabular
else:
    torch, nn, functional = LazyModule("torch"), LazyModule("torch.nn"), LazyModule("torch.nn.functional")
    kernels, modules = LazyModule("normlab_kernels"), LazyModule("normlab.spec.modules")
    tabular = LazyModule("normlab.spec.modules.tabular")
    Module = Tensor = Any
