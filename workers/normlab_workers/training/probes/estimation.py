"""Passes over the data that estimate each layer's statistics, or only score."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from normlab.probes.moments import ChannelMoments
from normlab_workers.training.probes.observing import (
    StatefulNorm,
    has_running_statistics,
    is_frozen,
    shadow_of,
    watching_inputs,
)
from normlab_workers.training.probes.sampling import CHANNELS_FOR_A_MEDIAN, Selection


@dataclass(frozen=True)
class Estimate:
    model: nn.Module
    """A copy that normalizes with the estimated statistics."""
    moments: dict[str, ChannelMoments]
    accuracy: float
    first_sample_means: Tensor
    """Each sample's channel means at the first layer with running statistics, in the order visited."""
    labels: Tensor


def accuracy(model: nn.Module, selection: Selection, multiple_of: int = 1) -> float:
    return _scored(model, selection, multiple_of)[0]


def _scored(model: nn.Module, selection: Selection, multiple_of: int = 1) -> tuple[float, Tensor]:
    """The accuracy, and the labels that it was taken against."""
    correct, seen = 0, []
    for inputs, labels in selection.chunks(multiple_of):
        correct += int((model(inputs)[: len(labels)].argmax(1) == labels).sum())
        seen.append(labels)
    return correct / len(selection.rows), torch.cat(seen)


def estimate(model: nn.Module, selection: Selection) -> Estimate:
    """Estimates every layer's statistics in one pass, in eval mode.

    Just before a layer runs, it takes the moments pooled so far as its running values. So a deep layer sees
    what it will see in eval mode, not the jitter of small batches, and without a pass for each layer.
    Frozen layers are measured, but keep the values that the network was trained around.
    """
    shadow = shadow_of(model)
    modules = {name: module for name, module in shadow.named_modules() if has_running_statistics(module)}
    moments = {name: ChannelMoments() for name in modules}
    first, kept_means = next(iter(modules)), []

    def observe(name: str, x: Tensor) -> None:
        means = moments[name].add(x)
        if name == first:
            kept_means.append(means[:, :CHANNELS_FOR_A_MEDIAN].clone())
        if not is_frozen(modules[name]):
            _adopt(modules[name], moments[name])

    with watching_inputs(shadow, {name: partial(observe, name) for name in modules}):
        score, labels = _scored(shadow, selection)
    return Estimate(shadow, moments, score, torch.cat(kept_means).cpu(), labels.cpu())


def _adopt(module: StatefulNorm, moments: ChannelMoments) -> None:
    """As in training, a channel whose statistics are not finite keeps its running values."""
    finite = moments.variance.float().isfinite()
    for name, estimated in (("running_mean", moments.mean), ("running_var", moments.variance)):
        buffer = module.get_buffer(name)
        buffer.copy_(estimated.where(finite, buffer))
