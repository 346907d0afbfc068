"""Changes to a copy of a model, each of which undoes one fault. The same edit is scored and handed out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from normlab.diagnosis.measuring.copies import device_of, on_input
from normlab.diagnosis.measuring.norms import Norm

Edit = Callable[[nn.Module], None]
Statistics = Mapping[str, tuple[Tensor, Tensor]]
"""A mean and a variance for each layer."""


def in_turn(*edits: Edit) -> Edit:
    def apply(model: nn.Module) -> None:
        for edit in edits:
            edit(model)

    return apply


def mark(name: str, model: nn.Module) -> None:
    """For an edit that works through hooks. A class without them then refuses the model's state dict."""
    model.register_buffer(name, torch.tensor(True, device=device_of(model)))


def load_statistics(statistics: Statistics, model: nn.Module) -> None:
    """As in training, a channel whose new statistics are not finite keeps its running values."""
    for name, estimates in statistics.items():
        norm = Norm.at(model, name)
        if norm.has_running_statistics:
            adopt(norm, *estimates)


def adopt(norm: Norm, mean: Tensor, variance: Tensor) -> None:
    finite = variance.float().isfinite()
    for buffer, estimate in zip(norm.statistics, (mean, variance), strict=True):
        buffer.copy_(estimate.clamp(max=torch.finfo(buffer.dtype).max).where(finite, buffer))


def give_statistics(names: Iterable[str], model: nn.Module) -> None:
    """Makes batch norms use running statistics in eval mode, where they have none or stay in train mode."""
    for norm in (Norm.at(model, name) for name in names):
        if norm.module.training:
            norm.module.training = False
            norm.module.register_forward_pre_hook(_leave_train_mode)
            mark("stays_in_eval_mode", norm.module)
        if not norm.has_running_statistics:
            weight, device = norm.tensor("weight"), device_of(model)
            zeros = torch.zeros(norm.channels, device=device, dtype=None if weight is None else weight.dtype)
            norm.module.register_buffer("running_mean", zeros)
            norm.module.register_buffer("running_var", torch.ones_like(zeros))
            norm.module.register_buffer("num_batches_tracked", torch.tensor(0, device=device))
            vars(norm.module)["track_running_stats"] = True


def _leave_train_mode(module: nn.Module, _arguments: object) -> None:
    module.training = False


def use_batch_statistics(sizes: Mapping[str, int | None], model: nn.Module) -> None:
    """These layers normalize as in training, but on this rank alone and with dropout still off.

    Each takes its samples in groups of the size named for it; null takes all that it is given.
    """
    for name, size in sizes.items():
        norm = Norm.at(model, name)
        if norm.type == "online_batch_norm":
            norm.module.train()
        elif norm.has_running_statistics:
            if not _are_sound(*norm.statistics):
                adopt(norm, torch.zeros_like(norm.statistics[0]), torch.ones_like(norm.statistics[1]))
            on_input(norm.module, partial(_with_own_statistics, size))


def _are_sound(mean: Tensor, variance: Tensor) -> bool:
    """Whether a value loses next to nothing when they are undone and applied again."""
    return mean.element_size() > 2 and bool(((mean.square() < 100 * variance) & variance.isfinite()).all())


def _with_own_statistics(size: int | None, module: nn.Module, x: Tensor) -> Tensor:
    dim = Norm.at(module, "").channel_dim(x)
    groups = x.movedim(dim, 1).float().unflatten(0, (-1, size if size and len(x) % size == 0 else len(x)))
    pooled = (1, *range(3, groups.dim()))
    centred = groups - groups.mean(pooled, keepdim=True)
    variance = centred.square().mean(pooled, keepdim=True)
    if getattr(module, "bessel", None) == "both":
        count = groups.numel() // variance.numel()
        variance *= count / max(count - 1, 1)
    return _as_if_normalized(module, centred, variance).flatten(0, 1).movedim(1, dim).to(x.dtype)


def use_statistics_per_call(
    statistics: Mapping[str, Sequence[tuple[Tensor, Tensor]]], model: nn.Module
) -> None:
    """The k-th call of a layer in a forward pass gets the k-th statistics, and any later one the last."""
    for name, calls in statistics.items():
        module = model.get_submodule(name)
        for key, rows in zip(("call_means", "call_vars"), zip(*calls, strict=True), strict=True):
            module.register_buffer(key, torch.stack(rows).float())
        vars(module)["calls_made"] = 0
        on_input(module, _with_statistics_of_call)
    model.register_forward_pre_hook(partial(_count_calls_anew, list(statistics)))


def _count_calls_anew(names: list[str], model: nn.Module, _arguments: object) -> None:
    for name in names:
        vars(model.get_submodule(name))["calls_made"] = 0


def _with_statistics_of_call(module: nn.Module, x: Tensor) -> Tensor:
    means, variances = module.get_buffer("call_means"), module.get_buffer("call_vars")
    call = min(vars(module)["calls_made"], len(means) - 1)
    vars(module)["calls_made"] += 1
    dim, shape = Norm.at(module, "").channel_dim(x), (-1, *[1] * (x.dim() - 2))
    centred = x.movedim(dim, 1).float()[None] - means[call].view(shape)
    return _as_if_normalized(module, centred, variances[call].view(shape))[0].movedim(1, dim).to(x.dtype)


def _as_if_normalized(module: nn.Module, centred: Tensor, variance: Tensor) -> Tensor:
    """Undoes in advance what the running statistics will do, for (groups, samples, channels, ...).

    So a layer of any class uses other statistics, and still applies its own scale, shift and activation.
    """
    norm = Norm.at(module, "")
    mean, running_var = (each.view(-1, *[1] * (centred.dim() - 3)).float() for each in norm.statistics)
    return torch.addcmul(mean, centred, ((running_var + norm.eps) / (variance + norm.eps)).sqrt())
