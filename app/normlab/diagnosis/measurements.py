"""What the probes measure of a model, and what can be found. The rules judge by these alone."""

from typing import Any, Literal

from pydantic import Field, model_validator

from normlab.records import Record
from normlab.scores.metrics import ACCURACY, Metric

# Causes come before their effects.
Code = Literal[
    "precision_loss",
    "statistics_not_finite",
    "random_in_eval",
    "batch_dependent",
    "differs_in_eval",
    "shared_layer",
    "future_leak",
    "batches_not_shuffled",
    "variance_collapse",
    "batch_too_small",
    "dead_channels",
    "degenerate_norm",
    "validation_shift",
    "stale_statistics",
    "noisy_statistics",
    "padding_in_statistics",
    "did_not_learn",
    "diverged",
    # These show only while a model trains.
    "frozen_but_updating",
    "updated_without_training",
    "training_in_eval_mode",
    "updated_twice",
    "growing_logits",
    "loss_spike",
]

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
    "mismatched",  # with each output given to another sample
    "shuffled",  # in shuffled batches as large as training's, where the batch matters
    "unpadded",  # each sample alone, with its padding cut off
    "refreshed",  # with buffers that have seen the training data again
    "kept_training",  # with a few modules in train mode
    "float32",  # in float32, after the best cure of any other fault
    "half",  # likewise in float16 or bfloat16
    "mixed",  # likewise, with a few layers kept in float32
    # On the validation data, with each batch's own statistics:
    "train_mode",  # and every module in train mode
    "switched",  # and a few modules in train mode
    # On the training data, normalizing with:
    "train",  # precise statistics
    "train_batch",  # each batch's own, in the order that training takes them
]

CURES: dict[Trial, str] = {
    "precise": "statistics measured afresh",
    "per_call": "statistics for each call of the shared layers",
    "per_sample": "each sample normalized by itself",
    "one_kind": "the statistics of one kind of training batch",
    "refreshed": "buffers measured afresh",
    "kept_training": "the modules to blame kept in train mode",
}
"""The trials that can be handed out as a repair, in words."""

HalfPrecision = Literal["float16", "bfloat16"]
LimitKind = Literal[
    "weights",
    "running_variance",
    "output",
    "stream",
    "squares",
    "sum_of_squares",
    "eps",
    "underflow",
    "inside",
    "rounding",
    "error",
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
    is_instance_norm: bool = False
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


class SamplePadding(Record):
    """A norm that gave a sample another output without its padding. Changes are relative."""

    layer: str
    share: float
    """Of that sample's positions."""
    layer_change: float
    output_change: float


class ModeGap(Record):
    """The modules that account for a gap between the modes."""

    modules: list[str]
    module_class: str
    """That of the first."""
    buffers: list[str] = Field(default_factory=list)
    """Those that they update in train mode."""
    is_random: bool = False
    has_fast_path: bool = False


class NormReach(Record):
    """A norm without running statistics, on its real input."""

    layer: str
    type: str
    values: int
    """How many share their statistics; 0 if that could not be told."""
    eps_ratio: float
    """Its eps over the variance of its input."""


class FutureLeak(Record):
    layers: list[str]
    change: float
    """Of the outputs for the first half of a sequence when its second half changes, over their spread."""


class Limit(Record):
    """A value that half precision has to hold, or cannot."""

    layer: str
    kind: LimitKind
    value: float
    error: str = ""


class Precision(Record):
    dtype: HalfPrecision
    is_own: bool
    """Whether the model came in it."""
    after: Trial | None
    """The cure that was applied first."""
    not_finite: float
    """The share of the samples whose output is NaN or infinite."""
    limit: Limit | None = None
    """The first that it passes."""
    kept: list[str] = Field(default_factory=list)
    """The modules in float32 in the `mixed` trial."""


class Measurements(Record):
    format_version: Literal[3] = 3
    metric: Metric = ACCURACY
    scores: dict[Trial, Score] = Field(default_factory=dict)
    """A trial that could show nothing new is left out."""
    is_ranked: bool = False
    """Whether the AUC took the place of a score of decisions, which could not tell the trials apart."""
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
    labels_per_sample: float = 1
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
    sample_padding: SamplePadding | None = None
    mode_gap: ModeGap | None = None
    norms: list[NormReach] = Field(default_factory=list)
    future_leak: FutureLeak | None = None
    precision: Precision | None = None
    headroom: Limit | None = None
    """Of a model in float32: the largest value that float16 would have to hold."""
    checked: list[str] = Field(default_factory=list)
    """What was looked at, in words."""
    unchecked: dict[str, str] = Field(default_factory=dict)
    """What could not be, and why."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        """Version 1 held only accuracies, each in a field of its own. Version 2 had fewer probes."""
        if not isinstance(stored, dict) or stored.get("format_version") not in (1, 2):
            return stored
        if stored["format_version"] == 1:
            values = {name: stored[f"{name}_accuracy"] for name in ("adapted", "train")} | stored["accuracy"]
            scores = {
                name: Score(value=each, accuracy=each) for name, each in values.items() if each is not None
            }
            stored = stored | {"scores": scores}
        return stored | {"format_version": 3}

    @property
    def was_watched(self) -> bool:
        """If not, the model may be pretrained, and the loader may not be the one that trained it."""
        return self.steps > 0

    @property
    def has_labels(self) -> bool:
        return self.metric.name != "agreement"

    def value(self, trial: Trial) -> float | None:
        return self.scores[trial].value if trial in self.scores else None

    def show(self, trial: Trial) -> str:
        return self.metric.show(self.scores[trial].value, 1)
