"""What the probes measure of a model. The rules judge by these alone."""

from typing import Any, Literal

from pydantic import Field, model_validator

from normlab.metrics import ACCURACY, Metric
from normlab.records import Record

Trial = Literal[
    # On the validation data, normalizing with:
    "running",  # the running statistics, which is eval mode
    "precise",  # statistics estimated afresh from the training data
    "batch",  # each batch's own, as in train mode
    "adapted",  # statistics estimated from the validation data itself
    "culprits",  # precise statistics in a few layers, and the running ones elsewhere
    "per_call",  # precise statistics for each call of a shared layer
    "per_sample",  # each sample's own
    "one_kind",  # precise statistics of one of the two kinds of training batch
    # On the validation data, in eval mode:
    "alone",  # one sample at a time
    "without_dropout",  # with every dropout call switched off
    "baseline",  # the commonest class or the mean, in place of the model
    # On the training data, normalizing with:
    "train",  # precise statistics
    "train_batch",  # each batch's own, in the order that training takes them
]


class Score(Record):
    value: float
    replicates: list[float] = Field(default_factory=list)
    """The value with each part of the samples left out in turn, from which its standard error follows."""
    accuracy: float | None = None
    """Of a classifier, whichever metric gave the value."""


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
    """Where its settings are: a dotted path into the spec, or else the module's name."""
    dropouts: list[str]
    """The places of the dropouts that act between the previous normalization and this one."""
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
    calls: int = 1
    """How often one forward pass runs the layer."""
    call_gap: float = 0
    """How far the statistics of single calls lie from those of all calls together."""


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
    step: int | None = None
    """The first step whose loss was not finite; null if training was not watched."""
    layer: str | None = None
    """The first layer whose output was not finite; null if only the loss was not."""
    weights_finite: bool = True
    """False if that layer's weights were already broken, by the gradient of the step before."""


class Instability(Record):
    """An output in eval mode that changed, although its sample did not."""

    module: str
    """The innermost one that gave another output for the same input. Empty for the model itself."""
    places: list[str] = Field(default_factory=list)
    """Of the norms that use their batch's statistics in eval mode."""
    stays_in_train_mode: bool = False
    """Whether `eval()` fails to reach that module."""


class Padding(Record):
    share: float
    """Of all positions in the training batches."""
    layer: str
    mean_gap: float
    variance_gap: float
    """Between that layer's statistics with the padded positions and without them."""


class Measurements(Record):
    format_version: Literal[2] = 2
    metric: Metric = ACCURACY
    scores: dict[Trial, Score] = Field(default_factory=dict)
    """A trial that could show nothing new is left out."""
    steps: int = 0
    """How long the model was trained; 0 if training was not watched."""
    last_batch_size: int | None = None
    """Set if the run ended on the short batch at the end of an epoch."""
    train_rows: int = 0
    val_rows: int = 0
    """The sizes of the splits; 0 where they are not known."""
    train_samples: int = 0
    val_samples: int = 0
    """How many samples were measured. A short run on much data takes only a part."""
    scored_on: Literal["validation", "training"] = "validation"
    """Without validation data, the training samples take its place."""
    is_like_for_like: bool = True
    """False where the two sets of samples may differ by how they were drawn, as with augmentation."""
    layers: list[LayerMeasurements] = Field(default_factory=list)
    unused_layers: list[str] = Field(default_factory=list)
    """Those with running statistics that eval mode never ran."""
    culprits: list[str] = Field(default_factory=list)
    """The layers of the `culprits` trial, the worst first."""
    loss_ratio: float | None = None
    """The loss on some training data, over that of the best constant answer."""
    order: Order | None = None
    divergence: Divergence | None = None
    randomness: Instability | None = None
    batch_dependence: Instability | None = None
    padding: Padding | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        """Version 1 held only accuracies, each in a field of its own."""
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        values = {name: stored[f"{name}_accuracy"] for name in ("adapted", "train")} | stored["accuracy"]
        scores = {name: Score(value=each, accuracy=each) for name, each in values.items() if each is not None}
        return stored | {"format_version": 2, "scores": scores}

    @property
    def was_watched(self) -> bool:
        """If not, the model may be pretrained, and the loader may not be the one that trained it."""
        return self.steps > 0

    def value(self, trial: Trial) -> float | None:
        return self.scores[trial].value if trial in self.scores else None

    def show(self, trial: Trial) -> str:
        return self.metric.show(self.scores[trial].value, 1)
