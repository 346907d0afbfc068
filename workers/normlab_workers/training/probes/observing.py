"""Looking into a network without touching it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeGuard

from torch import Tensor, nn

from normlab_kernels import BatchNorm1d, BatchNorm2d, OnlineBatchNorm

BatchNorm = BatchNorm1d | BatchNorm2d
StatefulNorm = BatchNorm | OnlineBatchNorm


def has_running_statistics(module: nn.Module) -> TypeGuard[StatefulNorm]:
    return isinstance(module, StatefulNorm) and module.running_var is not None


def is_frozen(module: StatefulNorm) -> bool:
    return isinstance(module, BatchNorm) and module.frozen


def shadow_of(model: nn.Module) -> nn.Module:
    """An eval-mode copy with its own buffers. It shares the parameters, which a forward pass only reads."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()}).eval()


def use_batch_statistics(shadow: nn.Module, batch_sizes: Mapping[str, int | None]) -> None:
    """Normalizes as training does, but on this rank alone and with dropout still off.

    Each layer takes its samples in groups of the size named for it; null takes all that it is given.
    """
    for name, module in shadow.named_modules():
        if isinstance(module, StatefulNorm):
            module.train()
        if isinstance(module, BatchNorm):
            module.statistics_group_size = 1
            module.ghost_batch_size = batch_sizes.get(name)


@contextmanager
def watching_inputs(model: nn.Module, observers: Mapping[str, Callable[[Tensor], object]]) -> Iterator[None]:
    """Shows each named layer's input to its observer, before the layer runs."""
    with ExitStack() as hooks:
        for name, observe in observers.items():
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(_input_hook(observe)))
        yield


def _input_hook(observe: Callable[[Tensor], object]) -> Callable[[nn.Module, tuple[Tensor, ...]], None]:
    def hook(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        observe(arguments[0].detach())

    return hook
