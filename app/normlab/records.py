"""What is known about a run. The worker, the store and the API share these shapes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, computed_field

Backend = Literal["cuda", "cpu", "reference"]
CheckpointRef = Literal["best", "last", "recalibrated", "adapted"]
RunKind = Literal["trained", "tracked", "script"]
Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
StopRequest = Literal["pause", "cancel"]
InterruptionCause = Literal["pause", "shutdown", "crash", "worker_lost"]
ErrorCode = Literal["diverged", "out_of_memory", "crashed", "install_failed", "internal"]
PredictionErrorCode = Literal["invalid", "too_large", "damaged", "out_of_memory", "crashed", "internal"]
ResultFormat = Literal["csv", "jsonl"]
MetricName = Literal[
    "loss",
    "accuracy",
    "balanced_accuracy",
    "f1",
    "auc",
    "average_precision",
    "rmse",
    "mae",
    "r2",
    "mse",
    "perplexity",
]

FINISHED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")
RECOMMENDED: Final = "recommended"
"""Wherever a checkpoint is named, this stands for the one that its run recommends."""
WEIGHTS_FILE = "model.safetensors"
MOST_CLASSES_IN_A_GRID = 1000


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


def _score_field(split: str, name: str) -> object:
    def read(record: "Scores | Results") -> float | None:
        scores: dict[str, float] = getattr(record.scores if isinstance(record, Results) else record, split)
        return scores.get(name)

    return computed_field(description="Null where it was not measured.", repr=False)(property(read))


if TYPE_CHECKING:

    class _NamedScores(Record):
        def __getattr__(self, name: str) -> float | None: ...

else:
    # Has every score as a read-only field, named for its split: `val_accuracy`, `test_rmse` and so on.
    _NamedScores = type(
        "_NamedScores",
        (Record,),
        {
            f"{split}_{name}": _score_field(split, name)
            for split in SplitScores.model_fields
            for name in get_args(MetricName)
        },
    )


class Scores(SplitScores, _NamedScores):
    """What one checkpoint's weights score. Accuracies are fractions."""

    thresholds: list[float] | None = None
    """One for each class, chosen on the validation split. The predicted class is the one whose probability is
    the greatest multiple of its threshold. Null where it is simply the likeliest."""


class Results(_NamedScores):
    best_step: int
    samples_per_second: float
    """Over the training steps, with their data loading and logging."""
    activation_bytes: int | None = None
    """The memory that one training step keeps for its backward pass, on one rank, if it was measured."""
    scores: SplitScores = Field(default_factory=SplitScores)
    """Of the best checkpoint."""
    baseline: SplitScores = Field(default_factory=SplitScores)
    """Of always predicting the train split's commonest class or its mean, unless `baseline_name` names
    another. Empty if it was not measured."""
    baseline_name: str | None = None
    """Such as "letter frequencies" or "last season"."""
    other_baselines: dict[str, SplitScores] = Field(default_factory=dict)
    """Further simple models by name, such as "last value" or "linear model"."""
    val_samples: int | None = None
    test_samples: int | None = None
    """How many were scored. Null where the run did not record it."""
    test_gain_error: float | None = None
    """The standard error of the deciding test score's gain over the baseline, from the samples' luck."""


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


class ForecastExample(Record):
    """In the data's units. Null is a missing value."""

    index: int
    """The window's place in the test split, from 0."""
    name: str = ""
    """Its series, and the time at which it starts."""
    history: list[float | None]
    """The last values that the model saw."""
    true: list[float | None]
    predicted: list[float | None]


class Importance(Record):
    """How much worse the deciding test score gets when one column's values are shuffled among the rows."""

    column: str
    loss: float
    """In the score's units. Below 0 if the score got better."""
    error: float
    """The standard error of that, from the luck of the rows and of the shuffling."""


class Evaluation(Record):
    """Where the best checkpoint goes wrong on the test split. What does not apply to the task is empty."""

    classes: list[ClassScores] = Field(default_factory=list)
    positive_class: str | None = None
    """Of two classes, the one that F1 and average precision are about."""
    thresholds: dict[str, float] = Field(default_factory=dict)
    """The checkpoint's decision thresholds, by class. Empty where it predicts the likeliest class."""
    curves: list[ClassCurves] = Field(default_factory=list)
    """Of the positive class, or of the six classes with the lowest average precision."""
    true: list[float] = Field(default_factory=list)
    """With `predicted`, up to 1,000 samples of a regression. The worst are among them."""
    predicted: list[float] = Field(default_factory=list)
    worst: list[Mistake] = Field(default_factory=list)
    """The 12 samples with the highest loss, among those predicted wrongly."""
    importances: list[Importance] = Field(default_factory=list)
    """Of a table's columns, the most important first."""
    forecasts: list[ForecastExample] = Field(default_factory=list)
    """A few windows, spread evenly over the split."""


class ConfusionMatrix(Record):
    """The best checkpoint's predictions on the test split."""

    classes: list[str]
    cells: list[tuple[int, int, int]]
    """Those that are not 0, row by row: the true class, the predicted class and the count."""

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def counts(self) -> list[list[int]] | None:
        """A row for each true class and a column for each predicted one. Null past 1,000 classes."""
        return self.among(range(len(self.classes))) if len(self.classes) <= MOST_CLASSES_IN_A_GRID else None

    def among(self, classes: Sequence[int]) -> list[list[int]]:
        """The rows and columns of these classes."""
        counts = {(true, predicted): count for true, predicted, count in self.cells}
        return [[counts.get((row, column), 0) for column in classes] for row in classes]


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
    note: str = ""
    """Why it has no prediction, or what makes its prediction less sure."""
    inputs: dict[str, float | str | None] = Field(default_factory=dict)
    """Where the data is a single row of a table: each value as it was understood."""


class PredictionSummary(Record):
    rows: int
    refused: int = 0
    """The rows that got no prediction. The column `prediction_note` says why."""
    preview: list[PredictedRow]
    """The first ten rows."""
    scored_rows: int
    """Those that came with a label that the model knows."""
    scored_unit: Literal["row", "window", "character"] = "row"
    """What `scored_rows` counts: a forecast is scored on windows, and a text on characters."""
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
