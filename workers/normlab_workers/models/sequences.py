"""What surrounds the layers of a network for text, signals or series: their inputs' norms, and any length."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.datasets.format import Manifest
from normlab.spec import NetworkPlan
from normlab.spec.modules.masks import run_masked

REVIN_EPS = 1e-5


class ChannelScaling(nn.Module):
    """By the train split's mean and standard deviation, unless the input norm is `none`. NaN stays NaN."""

    mean: Tensor
    std: Tensor

    def __init__(self, plan: NetworkPlan, manifest: Manifest) -> None:
        super().__init__()
        mean, std = (torch.tensor(each)[:, None] for each in (manifest.scaling.mean, manifest.scaling.std))
        is_raw = plan.input_norm == "none"
        self.register_buffer("mean", torch.zeros_like(mean) if is_raw else mean)
        self.register_buffer("std", torch.ones_like(std) if is_raw else std)
        self.register_buffer("usual", mean if is_raw else torch.zeros_like(mean))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class SequenceNetwork(nn.Sequential):
    def __init__(self, layers: OrderedDict[str, nn.Module], plan: NetworkPlan, manifest: Manifest) -> None:
        super().__init__(layers)
        self._shape = plan.layers[0].input_shape
        self._input_norm, self._has_padding = plan.input_norm, manifest.has_padding
        self._context = plan.context or 0
        self.takes_any_length = plan.fixed_length is None

    def example(self) -> Tensor:
        """A batch to trace it with. A size of 1 would be taken for a constant."""
        channels, length = self._shape
        return torch.zeros(2, channels, length + self.takes_any_length)


class TextNetwork(SequenceNetwork):
    """From N×L tokens to N×L×vocabulary logits."""

    def example(self) -> Tensor:
        return torch.zeros(2, 3 * self._context + 1, dtype=torch.int64)

    def forward(self, tokens: Tensor) -> Tensor:
        if not torch.compiler.is_exporting() and tokens.shape[1] <= self._context:
            return run_masked(self, tokens, None)[0]
        # Windows overlap, so that each position sees at least half a context.
        (samples, length), context, device = tokens.shape, self._context, tokens.device
        hop = max(context // 2, 1)
        windows = (torch.sym_max(length - context, 0) + hop - 1) // hop + 1
        places = torch.arange(windows, device=device)[:, None] * hop + torch.arange(context, device=device)
        logits, _ = run_masked(self, tokens[:, places.clamp(max=length - 1)].flatten(0, 1), None)
        positions = torch.arange(length, device=device)
        window = (positions - (context - hop)).clamp(min=0) // hop
        return logits[
            torch.arange(samples, device=device)[:, None] * windows + window, positions - window * hop
        ]


class SignalNetwork(SequenceNetwork):
    """Takes N×C×L. A signal ends with its last value that is not NaN, and a gap before that is the mean."""

    def forward(self, signals: Tensor) -> Tensor:
        scaling, *layers = self
        if self.takes_any_length and torch.compiler.is_exporting():
            # An exported model would refuse a signal that the strides leave fewer than three positions of.
            shrinks_by = math.prod(getattr(layer, "shrinks_by", 1) for layer in layers)
            signals = functional.pad(signals, (0, 2 * shrinks_by), value=math.nan)
        x, missing = scaling(signals), signals.isnan()
        mask: Tensor | None = None
        if self._has_padding or not self.training:
            positions = torch.arange(x.shape[2], device=x.device)
            mask = positions <= (positions * ~missing).amax((1, 2))[:, None]
            if not (self.training or torch.compiler.is_exporting()) and mask.all():
                mask = None
        return run_masked(layers, x.where(~missing, scaling.get_buffer("usual")), mask)[0]


class SeriesNetwork(SequenceNetwork):
    """From N×C×lookback to the first channel's next values. A missing input is its window's mean."""

    def forward(self, windows: Tensor) -> Tensor:
        scaling, *layers = self
        x, known = scaling(windows), ~windows.isnan()
        counts = known.sum(2, keepdim=True)
        means = x.where(known, 0).sum(2, keepdim=True) / counts.clamp(min=1)
        means = means.where(counts > 0, scaling.get_buffer("usual"))
        x = x.where(known, means)
        centre, spread = torch.zeros_like(means), torch.ones_like(means)
        if self._input_norm == "revin":
            centre, spread = means, ((x - means).square().mean(2, keepdim=True) + REVIN_EPS).sqrt()
        elif self._input_norm == "last_value":
            centre = x.gather(2, (torch.arange(x.shape[2], device=x.device) * known).amax(2, keepdim=True))
        y = run_masked(layers, (x - centre) / spread, None)[0] * spread[:, 0] + centre[:, 0]
        return y * scaling.get_buffer("std")[0] + scaling.get_buffer("mean")[0]


NETWORKS: dict[str, type[SequenceNetwork]] = {
    "text": TextNetwork,
    "signal": SignalNetwork,
    "series": SeriesNetwork,
}
