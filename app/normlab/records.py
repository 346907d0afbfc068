"""What is known about a run. The worker, the store and the API share these shapes."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Backend = Literal["cuda", "cpu", "reference"]
CheckpointRef = Literal["best", "last", "recalibrated", "adapted"]
RunKind = Literal["trained", "tracked"]
Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
StopRequest = Literal["pause", "cancel"]
InterruptionCause = Literal["pause", "shutdown", "crash", "worker_lost"]
ErrorCode = Literal["diverged", "out_of_memory", "crashed", "internal"]
PredictionErrorCode = Literal["invalid", "too_large", "damaged", "out_of_memory", "crashed", "internal"]
ResultFormat = Literal["csv", "jsonl"]

FINISHED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")
WEIGHTS_FILE = "model.safetensors"


class Record(BaseModel):
    """JSON has no non-finite numbers, so they travel as "NaN", "Infinity" and "-Infinity"."""

    model_config = ConfigDict(ser_json_inf_nan="strings", use_attribute_docstrings=True)


class Series(Record):
    steps: list[int]
    values: list[float]


class LayerStatistics(Record):
    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    type: str
    channels: int
    series: dict[str, list[float]]
    """One row of each series: a value for each channel, or a few that sum the layer up."""


class SplitScores(Record):
    """Every score that applies, by its name. Empty where the split was not scored."""

    val: dict[str, float] = Field(default_factory=dict)
    test: dict[str, float] = Field(default_factory=dict)


class Scores(SplitScores):
    """What one checkpoint's weights score. Accuracies are fractions; null means not measured."""

    val_accuracy: float | None = None
    val_loss: float | None = None
    test_accuracy: float | None = None

    @model_validator(mode="after")
    def _fill_both_forms(self) -> Self:
        """Release 0.1.0 stored these three fields alone, and its programs read them."""
        for field in ("val_loss", "val_accuracy", "test_accuracy"):
            split, _, name = field.partition("_")
            if (value := getattr(self, split).get(name, getattr(self, field))) is not None:
                getattr(self, split)[name] = value
                setattr(self, field, value)
        return self


class Results(Record):
    best_step: int
    val_accuracy: float | None
    """Null for regression."""
    val_loss: float
    test_accuracy: float | None
    samples_per_second: float
    """Over the training steps, with their data loading and logging."""
    activation_bytes: int | None = None
    """The memory that one training step keeps for its backward pass, on one rank. Null for runs of 0.1.0."""
    scores: SplitScores = Field(default_factory=SplitScores)
    """Of the best checkpoint."""
    baseline: SplitScores = Field(default_factory=SplitScores)
    """Of always predicting the train split's commonest class, or its mean. Empty for runs of 0.1.0."""
    val_samples: int | None = None
    test_samples: int | None = None
    """How many were scored. Null where the run did not record it."""
    test_gain_error: float | None = None
    """The standard error of the deciding test score's gain over the baseline, from the samples' luck."""

    @model_validator(mode="after")
    def _fill_scores(self) -> Self:
        """Release 0.1.0 stored none."""
        if not self.scores.val:
            old = Scores(
                val_accuracy=self.val_accuracy, val_loss=self.val_loss, test_accuracy=self.test_accuracy
            )
            self.scores = SplitScores(val=old.val, test=old.test)
        return self


class Jackknife(Record):
    """How much a validation score owes to the luck of the samples. Runs on one dataset share the groups."""

    samples: int
    scores: list[float]
    """The score again, with each group of samples left out in turn."""


class ClassScores(Record):
    name: str
    samples: int
    precision: float | None
    """Null if the class was never predicted."""
    recall: float | None
    """Null if it has no samples."""
    f1: float | None


class ClassCurves(Record):
    """One class against the rest. The lists have a value for each of up to 200 falling thresholds."""

    name: str
    auc: float
    average_precision: float
    recall: list[float]
    false_positive_rate: list[float]
    precision: list[float]


class Mistake(Record):
    index: int
    """Its place in the test split, from 0."""
    true: str | float
    predicted: str | float
    probability: float | None = None
    """Of the predicted class."""
    image: str | None = None
    """A thumbnail, as a data URL."""
    cells: dict[str, float | str | None] = Field(default_factory=dict)
    """A table's row, up to its first 30 columns."""


class Evaluation(Record):
    """Where the best checkpoint goes wrong on the test split. What does not apply to the task is empty."""

    classes: list[ClassScores] = Field(default_factory=list)
    positive_class: str | None = None
    """Of two classes, the one that F1 and average precision are about."""
    curves: list[ClassCurves] = Field(default_factory=list)
    """Of the positive class, or of the six classes with the lowest average precision."""
    true: list[float] = Field(default_factory=list)
    """With `predicted`, up to 1,000 samples of a regression. The worst are among them."""
    predicted: list[float] = Field(default_factory=list)
    worst: list[Mistake] = Field(default_factory=list)
    """The 12 samples with the highest loss, among those predicted wrongly."""


class ConfusionMatrix(Record):
    classes: list[str]
    counts: list[list[int]]
    """On the test split: a row for each true class and a column for each predicted one."""


class SparseConfusionMatrix(Record):
    classes: list[str]
    cells: list[tuple[int, int, int]]
    """Those that are not 0, row by row: the true class, the predicted class and the count."""


class StoredFile(BaseModel, frozen=True):
    name: str
    size: int
    sha256: str


class RunError(Record):
    code: ErrorCode
    message: str


class PredictionError(Record):
    code: PredictionErrorCode
    """`invalid` and `too_large` are about the data, and `damaged` about the storage."""
    message: str


class PredictedRow(Record):
    carried: dict[str, str]
    """The start of the first few columns that are carried along."""
    prediction: str | float | None
    probabilities: dict[str, float]
    """Of the five likeliest classes, the likeliest first."""


class PredictionSummary(Record):
    rows: int
    preview: list[PredictedRow]
    """The first ten rows."""
    scored_rows: int
    """Those that came with a label that the model knows."""
    scores: dict[str, float]
    baseline: dict[str, float]
    """What always predicting the dataset's commonest class, or its mean, scores on the same rows."""
    unseen: dict[str, int]
    """For each column, how many cells hold a category that training did not see."""
    unreadable: dict[str, int]
    """For each column, how many cells are not the numbers or dates that training saw."""
    warnings: list[str]
    """Those counts, and whatever else did not fit, as sentences."""


class DeviceReport(Record):
    device: str = Field(examples=["cpu", "cuda:0"])
    name: str
    backend: Backend
    """What runs the project's layers on this device."""
    problem: str | None = None
    """Why the project's kernels are not used here, if they failed their check."""
