"""Single numbers that sum up a layer's channels.

They are means and medians, never the worst channel: healthy networks have a few that are far off.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from normlab.diagnosis.measurements import LayerMeasurements, Measurements

_GOOD_FIT = 0.95
_MEAN_ALARM = 0.4
_VARIANCE_ALARM = 0.3
_NO_VARIANCE = 1e-8
_NO_WEIGHT = 0.05
# A normalized value hardly ever lies further out than this.
_REACH = 4.0
_MEAN_ABSOLUTE_NORMAL = math.sqrt(2 / math.pi)


class Gap(NamedTuple):
    """How far some statistics lie from the true ones, over the channels that vary."""

    mean: float
    """The mean of |mean − true mean| ÷ true σ."""
    variance: float
    """The mean of |log(variance ÷ true variance)|."""

    @property
    def total(self) -> float:
        return self.mean + self.variance


def fits_training_data(measured: Measurements) -> bool:
    """If so, whatever hampers its training has done the network little harm."""
    return (train_accuracy(measured) or 0) >= _GOOD_FIT


def scores_well(measured: Measurements) -> bool:
    is_near_best = measured.metric.highest == 1 and (measured.value("running") or 0) >= _GOOD_FIT
    return fits_training_data(measured) or (is_near_best and measured.has_labels)


def train_accuracy(measured: Measurements) -> float | None:
    """Or, for a model that has none, another score whose best is 1."""
    train = measured.scores.get("train")
    if train is None:
        return None
    return train.value if train.accuracy is None and measured.metric.highest == 1 else train.accuracy


def alarm_level(layer: LayerMeasurements) -> float:
    """Above 1, the running statistics are further off than a healthy layer's."""
    gap = running_gap(layer)
    return max(gap.mean / _MEAN_ALARM, gap.variance / _VARIANCE_ALARM)


def broken_channels(layer: LayerMeasurements) -> int:
    pairs = zip(layer.running_mean, layer.running_var, strict=True)
    return sum(not (math.isfinite(mean) and 0 <= variance < math.inf) for mean, variance in pairs)


def running_gap(layer: LayerMeasurements) -> Gap:
    return gap_to(layer, layer.running_mean, layer.running_var)


def validation_gap(layer: LayerMeasurements) -> Gap:
    if layer.val_mean is None or layer.val_var is None:
        return Gap(0, 0)
    return gap_to(layer, layer.val_mean, layer.val_var)


def chance_gap(layer: LayerMeasurements, samples: float) -> Gap:
    """The gap to expect of statistics that rest on this many samples."""
    error = _MEAN_ABSOLUTE_NORMAL / math.sqrt(samples)
    return Gap(layer.mean_spread * error, layer.variance_spread * error)


def samples_remembered(layer: LayerMeasurements, last_batch_size: int | None = None) -> float:
    """The size of a plain sample whose mean is as steady as the running mean."""
    momentum, size = layer.averaging.momentum, layer.averaging.samples_per_update
    variance = momentum / (2 - momentum) / size
    if last_batch_size and layer.batch_size is not None:
        variance += momentum**2 * (1 / last_batch_size - 1 / size)
    return 1 / variance if variance > 0 else math.inf


def initial_share(layer: LayerMeasurements) -> float:
    """How much of the median channel's running variance is still the value that it started from."""
    left = (1 - layer.averaging.momentum) ** layer.averaging.updates * layer.averaging.initial_variance
    return _median(min(left / layer.running_var[c], 1) for c in _live(layer) if layer.running_var[c] > 0)


def variance_ratio(layer: LayerMeasurements) -> float:
    """The running variance over the true one, for the median channel."""
    eps = layer.eps + _NO_VARIANCE
    return _median(((layer.running_var[c] + eps) / (layer.true_var[c] + eps) for c in _live(layer)), 1)


def batch_jitter(layer: LayerMeasurements) -> float:
    """How far a batch's mean strays from the true one, in standard deviations of the channel."""
    return 0 if layer.batch_size is None else layer.mean_spread / math.sqrt(layer.batch_size)


def collapsed_share(layer: LayerMeasurements, ratio: float) -> float:
    """The channels whose running variance is near 0, and `ratio` times below that of their input."""
    near_zero = max(1e-3, layer.eps)
    return fmean(
        running <= near_zero and true > ratio * running + _NO_VARIANCE
        for running, true in zip(layer.running_var, layer.true_var, strict=True)
    )


def decays_blindly(layer: LayerMeasurements) -> bool:
    """Whether the running variance has sunk to one value in all channels, which data would never do.

    It shows a collapse that overflowed the network on the way down, and left no input to compare with.
    """
    lowest, highest = min(layer.running_var), max(layer.running_var)
    sunk = highest < layer.averaging.initial_variance / 4
    return len(layer.running_var) > 1 and sunk and highest <= 1.001 * lowest


def constant_channels(layer: LayerMeasurements) -> set[int]:
    return {channel for channel, variance in enumerate(layer.true_var) if variance < _NO_VARIANCE}


def silenced_channels(layer: LayerMeasurements) -> set[int]:
    """Those whose learned scale is near 0."""
    return {channel for channel, weight in enumerate(layer.weight or ()) if abs(weight) < _NO_WEIGHT}


def shut_channels(layer: LayerMeasurements) -> set[int]:
    """Those whose learned shift is so far below 0 that the ReLU after them never fires."""
    if not layer.rectified or layer.weight is None or layer.bias is None:
        return set()
    pairs = enumerate(zip(layer.weight, layer.bias, strict=True))
    return {channel for channel, (weight, bias) in pairs if bias + _REACH * abs(weight) < 0}


def gap_to(layer: LayerMeasurements, mean: Sequence[float], variance: Sequence[float]) -> Gap:
    live = [c for c in _live(layer) if math.isfinite(mean[c]) and 0 <= variance[c] < math.inf]
    if not live:
        return Gap(0, 0)
    # The layer adds eps too, so a difference far below it changes nothing.
    eps = layer.eps + _NO_VARIANCE
    return Gap(
        fmean(abs(mean[c] - layer.true_mean[c]) / math.sqrt(layer.true_var[c] + eps) for c in live),
        fmean(abs(math.log((variance[c] + eps) / (layer.true_var[c] + eps))) for c in live),
    )


def _live(layer: LayerMeasurements) -> list[int]:
    return [channel for channel, variance in enumerate(layer.true_var) if _NO_VARIANCE <= variance < math.inf]


def _median(values: Iterable[float], default: float = 0) -> float:
    return median(list(values) or [default])
