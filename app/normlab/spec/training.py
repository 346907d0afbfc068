"""How a network is trained and judged, and how many steps that takes."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from normlab.scores.metrics import METRICS
from normlab.spec.base import (
    AnyCase,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Pixels,
    Positive,
    ProperFraction,
    SpecModel,
    typed,
)
from normlab.spec.tasks import TASKS

if TYPE_CHECKING:
    TaskName = str
    MetricName = str
else:
    TaskName, MetricName = Literal[*TASKS.close()], Literal[*METRICS]


class _Optimizer(SpecModel):
    type: str
    lr: NonNegative
    weight_decay: NonNegative
    norm_weight_decay: NonNegative | None = None
    """The weight decay of normalization layers' parameters; 0 exempts them. The default is `weight_decay`."""
    base_batch_size: Count | None = None
    """The batch size that `lr` is meant for. Any other scales it in proportion (Goyal et al., 2017)."""
    backbone_lr_factor: NonNegative = 1.0
    """Multiplies the learning rate of all but the head. 0.1 is usual when fine-tuning."""


class SGD(_Optimizer):
    """`torch.optim.SGD`."""

    type: Literal["sgd"] = "sgd"
    lr: NonNegative = 0.05
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """The L2 penalty."""
    momentum: ProperFraction = 0.9
    """The weight of the previous update."""
    nesterov: bool = False
    """Whether to use Nesterov's momentum."""

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self


class AdamW(_Optimizer):
    """`torch.optim.AdamW`."""

    type: Literal["adamw"] = "adamw"
    lr: NonNegative = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegative = 0.01
    """The decoupled weight decay."""
    betas: tuple[ProperFraction, ProperFraction] = (0.9, 0.999)
    """The decay of the gradient's running mean, and of its square's."""
    eps: Positive = 1e-8
    """Added to the denominator."""


class RandomCrop(SpecModel):
    """torchvision's `RandomCrop` at the image's own size: pad each training image, and crop it at random."""

    padding: Pixels = 4
    """The pixels added on each side."""


class RandomResizedCrop(SpecModel):
    """torchvision's `RandomResizedCrop`: a random part of each training image, enlarged to the whole."""

    scale: tuple[Annotated[Fraction, Field(gt=0)], Fraction] = (0.08, 1.0)
    """The least and the greatest share of the image's area."""
    ratio: tuple[Positive, Positive] = (0.75, 1.3333)
    """The least and the greatest ratio of its width to its height."""

    @field_validator("scale", "ratio")
    @classmethod
    def _check_order(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError(f"the lower bound comes first: [{bounds[1]:g}, {bounds[0]:g}]")
        return bounds


class RandomHorizontalFlip(SpecModel):
    """Mirrors training images at random."""

    p: Fraction = 0.5
    """The probability that an image is mirrored."""


class EarlyStopping(SpecModel):
    """Ends the run once `training.metric` has stopped improving on the validation split."""

    patience: Count = 5
    """The validations in a row without an improvement that end the run."""
    min_delta: NonNegative = 0.0
    """An improvement is a gain of more than this, in the metric's units. Accuracies are fractions."""


class Training(SpecModel):
    """The loss follows the dataset's task: cross-entropy for classes, and squared error for a quantity."""

    epochs: Count | None = None
    """Passes over the train split. Give this, `steps`, or neither."""
    steps: Count | None = None
    """Optimizer steps, which keeps a comparison across batch sizes fair. With no length given, a run takes 10
    epochs' worth and at least 300, or 5 and at least 100 from a pretrained model. Past 20,000, it takes those
    or one epoch."""
    batch_size: Count = Field(default_factory=lambda: 64)
    """Samples in a step, over all ranks. The default is 64, halved until it is at most three quarters of the
    train split."""
    optimizer: Annotated[SGD | AdamW, Field(discriminator="type"), typed("sgd")] = SGD()
    """What updates the weights. For a pretrained model the default is `adamw`
    with `backbone_lr_factor: 0.1`."""
    schedule: Annotated[Literal["cosine", "constant"], AnyCase] = "cosine"
    """The learning rate after the warm-up."""
    final_lr_factor: Fraction = 0.0
    """The share of the peak learning rate at which the cosine ends."""
    warmup_steps: CountOrZero = 0
    """Steps over which the learning rate rises linearly to its peak."""
    clip_grad_norm: Positive | None = None
    """Scale the gradient down wherever its L2 norm is above this."""
    label_smoothing: Fraction = 0.0
    """As in `torch.nn.CrossEntropyLoss`."""
    class_weights: Annotated[Literal["balanced"] | dict[str, NonNegative], AnyCase] | None = None
    """How much each class counts in the training loss. `balanced` gives all the same total. In a mapping
    from names to weights, the classes left out have 1."""
    metric: Annotated[MetricName, AnyCase] | None = None
    """The [score](scores.md) that decides the best checkpoint, early stopping and rankings. The default is
    `accuracy`, or `rmse` for regression. For [imbalanced classes](scores.md#imbalanced-classes) it is
    `average_precision` if there are two, and otherwise `balanced_accuracy`."""
    keep: Annotated[Literal["best", "last"], AnyCase] = "best"
    """Which weights become the `best` checkpoint: those with the best validation score, or the last. On
    signals with under 30 to validate on, the default of `fcn` and `transformer` is `last`."""
    tune_thresholds: bool | None = None
    """Whether the validation split chooses how likely a class must be to be predicted. By default it does
    for imbalanced classes, unless the metric is `accuracy`. False predicts the likeliest class."""
    folds: Annotated[Count, Field(ge=2, le=20)] | None = None
    """Cross-validation, for a table or signals. The train and validation splits are pooled and cut into this
    many folds. A run with seed s validates on fold s % folds, and trains on the others. The test split stays
    as it is."""
    random_crop: RandomCrop | None = None
    """For images only."""
    random_resized_crop: RandomResizedCrop | None = None
    """For photographs."""
    random_horizontal_flip: RandomHorizontalFlip | None = None
    """For images only."""
    early_stopping: EarlyStopping | None = None
    """Off unless given."""
    shuffle: bool = True
    """False keeps the order of the file."""
    drop_last: bool = True
    """Whether to leave out an epoch's last batch when it is short."""
    precision: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    """`bfloat16` trains under autocast. Weights and statistics stay in float32."""

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _check_class_weights(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """One message, where each member of the union would give its own."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be balanced, or give classes weights of 0 or more, as {yes: 10}") from None

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give either epochs or steps")
        return self

    @property
    def peak_lr(self) -> float:
        base = self.optimizer.base_batch_size
        return self.optimizer.lr * (self.batch_size / base if base else 1)


def steps_per_epoch(training: Training, train_rows: int) -> int:
    full, rest = divmod(train_rows, training.batch_size)
    return full + (rest > 0 and not training.drop_last)


def total_steps(training: Training, train_rows: int) -> int:
    if training.epochs is not None:
        return training.epochs * steps_per_epoch(training, train_rows)
    assert training.steps is not None, "planning gives every run a length"
    return training.steps
