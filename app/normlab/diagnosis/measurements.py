"""What the training process measures at the end of a run. The rules judge by these alone."""

from typing import Literal

from pydantic import Field

from normlab.records import Record


class Accuracies(Record):
    """The final weights on the validation data, by the statistics that normalize. Null: not measured."""

    running: float | None = None
    """With the running statistics: what eval mode scores."""
    precise: float | None = None
    """With statistics estimated afresh from the training data."""
    batch: float | None = None
    """With each batch's own statistics, as in train mode."""


class Averaging(Record):
    """How a layer gathered its running statistics."""

    momentum: float
    """The weight of the latest update; 0 for a frozen layer."""
    updates: int
    samples_per_update: int
    initial_variance: float
    tracks_variance: bool = True


class LayerMeasurements(Record):
    """One layer that keeps running statistics. Each list has a value for each channel."""

    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    place: str
    """Where the spec holds its settings, as a dotted path."""
    dropouts: list[str]
    """The places of the dropout rates that act between the previous normalization and this one."""
    eps: float
    frozen: bool
    averaging: Averaging
    batch_size: int | None
    """The samples that are normalized together in training; null where the layer needs no batch."""
    ghost_batches: bool
    positions: int
    """The values that one sample has in each channel."""
    weight: list[float] | None
    bias: list[float] | None
    rectified: bool
    """Whether a ReLU is fused with it."""
    running_mean: list[float]
    running_var: list[float]
    true_mean: list[float]
    true_var: list[float]
    """Of the layer's input over the training data, with dropout off. If the run diverged: its last batch."""
    val_mean: list[float] | None = None
    val_var: list[float] | None = None
    mean_spread: float
    """How far one sample's mean lies from the true mean, in standard deviations of the channel."""
    variance_spread: float
    """How far one sample's mean square deviation lies from the true variance, relative to it."""


class Order(Record):
    """How the training samples follow each other.

    A dispersion is the variance between the means of windows, over what chance gives: 1 for shuffled data.
    """

    window: int
    """The consecutive samples in a window."""
    dispersion: float
    """Of the input of the first layer with running statistics, for the median channel."""
    class_dispersion: float = 1
    """Of the share of each class, for the median class. A channel's mean may say little about the class."""


class Divergence(Record):
    step: int
    """The first step whose loss was not finite."""
    layer: str | None = None
    """The first layer whose output was not finite; null if only the loss was not."""
    weights_finite: bool = True
    """False if that layer's weights were already broken, by the gradient of the step before."""


class Measurements(Record):
    format_version: Literal[1] = 1
    accuracy: Accuracies = Accuracies()
    adapted_accuracy: float | None = None
    """On the validation data, with statistics estimated from that data itself."""
    train_accuracy: float | None = None
    """On the training data, with precise statistics."""
    steps: int = 0
    last_batch_size: int | None = None
    """Set if the run ended on the short batch at the end of an epoch."""
    train_rows: int = 0
    train_samples: int = 0
    val_samples: int = 0
    """How many samples were measured. A short run on much data takes only a part."""
    layers: list[LayerMeasurements] = Field(default_factory=list)
    order: Order | None = None
    divergence: Divergence | None = None
