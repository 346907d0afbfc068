"""Copies of a model to experiment on, and hooks that watch or change what its norms are given."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normlab.probes.norms import Norm

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_PLAIN = (nn.Module, int, float, str, set, type(None))


def shadow_of(model: nn.Module) -> nn.Module:
    """An eval-mode copy with its own buffers. It shares the parameters, which a forward pass only reads."""
    return copy_of(model, sharing=model.parameters())


def copy_of(model: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """In eval mode. What refuses to be copied, such as a lock or a logger's file, is shared."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in sharing}
    parts = {id(part): part for part in (*model.modules(), *model.parameters(), *model.buffers())}
    for value in (value for module in model.modules() for value in _attributes(module)):
        if isinstance(value, Tensor):
            if not value.is_leaf:  # `weight_norm` leaves one, and deepcopy refuses it.
                memo[id(value)] = value.detach().clone()
        elif not isinstance(value, _PLAIN) and not _can_be_copied(value, parts):
            memo[id(value)] = value
    copied = copy.deepcopy(model, memo)
    copied.eval()  # An override of `train` need not return the module.
    return copied


def _attributes(module: nn.Module) -> Iterator[object]:
    """With the items of its dicts and lists, among which are its hooks."""
    for value in vars(module).values():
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
        changed = self._change(module, args[0] if key is None else kwargs[key])
        if changed is None:
            return None
        return ((changed, *args[1:]), kwargs) if key is None else (args, kwargs | {key: changed})


@contextmanager
def watching_inputs(norms: Iterable[Norm], observe: Callable[[Norm, Tensor], None]) -> Iterator[None]:
    """Shows each layer's input to `observe` before the layer runs, with its channels in dimension 1."""

    def show(norm: Norm, _: nn.Module, x: Tensor) -> None:
        if x.numel():
            channels_last = norm.has_running_statistics and norm.channel_dim(x) != 1
            observe(norm, x.detach().movedim(-1, 1) if channels_last else x.detach())

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(on_input(norm.module, partial(show, norm)))
        yield


def use_batch_statistics(norms: Iterable[Norm], batch_sizes: Mapping[str, int | None]) -> None:
    """Makes a shadow's layers normalize as in training, but on this rank alone and with dropout still off.

    Each takes its samples in groups of the size named for it, or else all that it is given.
    """
    for norm in norms:
        if norm.type == "online_batch_norm":
            norm.module.train()
        elif norm.has_running_statistics and not norm.is_always_frozen:
            mean, variance = norm.statistics
            mean.zero_()
            variance.fill_(1)
            on_input(norm.module, partial(with_own_statistics, batch_sizes.get(norm.name)))


def with_own_statistics(size: int | None, module: nn.Module, x: Tensor) -> Tensor:
    """The input that makes a layer in eval mode normalize each `size` samples of `x` by themselves."""
    dim = Norm("", module, "").channel_dim(x)
    values = x.movedim(dim, 1).float()
    groups = values.unflatten(0, (-1, size if size and len(x) % size == 0 else len(x)))
    pooled = (1, *range(3, groups.dim()))
    centred = groups - groups.mean(pooled, keepdim=True)
    variance = centred.square().mean(pooled, keepdim=True)
    if getattr(module, "bessel", None) == "both":
        count = groups.numel() // variance.numel()
        variance *= count / max(count - 1, 1)
    return as_if_normalized(module, centred, variance).flatten(0, 1).movedim(1, dim).to(x.dtype)


def as_if_normalized(module: nn.Module, centred: Tensor, variance: Tensor) -> Tensor:
    """Undoes in advance what the running statistics will do, for (groups, samples, channels, ...).

    So a layer of any class uses other statistics, and still applies its own scale, shift and activation.
    """
    norm = Norm("", module, "")
    mean, running_var = (each.view(-1, *[1] * (centred.dim() - 3)).float() for each in norm.statistics)
    return torch.addcmul(mean, centred, ((running_var + norm.eps) / (variance + norm.eps)).sqrt())
