"""What a score is called, which way is better, and how it is shown."""

import math
from collections.abc import Collection, Sequence

from normlab.records import Record

# Classes are imbalanced where the commonest has more than this many times the rows of the rarest.
IMBALANCE_RATIO = 3


class Metric(Record, frozen=True):
    name: str
    label: str
    """The name as a sentence has it, such as "balanced accuracy"."""
    higher_is_better: bool = True
    lowest: float | None = None
    """Null where it has no bound."""
    highest: float | None = None
    percent: bool = False
    """Whether it is a fraction that people read as a percentage."""

    @property
    def title(self) -> str:
        """The label as a heading has it."""
        return self.label[:1].upper() + self.label[1:]

    @property
    def bounds(self) -> tuple[float, float]:
        lowest, highest = self.lowest, self.highest
        return -math.inf if lowest is None else lowest, math.inf if highest is None else highest

    def on(self, split: str) -> str:
        """Such as "validation AUC". A tracked run's own metric is a series, whose name has its split."""
        return f"{split} {self.label}" if self in METRICS.values() else self.label

    def gain(self, before: float, after: float) -> float:
        """Positive where `after` is the better."""
        return after - before if self.higher_is_better else before - after

    def sort_key(self, value: float | None) -> float:
        """Sorts the best first, and last what is missing or not a number."""
        if value is None or math.isnan(value):
            return math.inf
        return -value if self.higher_is_better else value

    def clip(self, value: float) -> float:
        lowest, highest = self.bounds
        return min(max(value, lowest), highest)

    def show(self, value: float | None, decimals: int = 2) -> str:
        """A percentage with so many decimals, or a number with as many digits as that would have."""
        if value is None:
            return "–"
        if self.percent:
            return f"{value:.{decimals}%}"
        digits = decimals + 2
        return f"{value:,.0f}" if 10 ** (digits - 1) - 1 < abs(value) < 1e12 else f"{value:#.{digits}g}"

    def show_difference(self, difference: float, decimals: int = 2) -> str:
        return f"{100 * difference:.{decimals}f} points" if self.percent else self.show(difference, decimals)

    def show_spread(self, spread: float, decimals: int = 2) -> str:
        """What follows a score and "±"."""
        return self.show(spread, decimals).removesuffix("%")


LOSS = Metric(name="loss", label="loss", higher_is_better=False, lowest=0)
ACCURACY = Metric(name="accuracy", label="accuracy", lowest=0, highest=1, percent=True)
BALANCED_ACCURACY = Metric(
    name="balanced_accuracy", label="balanced accuracy", lowest=0, highest=1, percent=True
)
F1 = Metric(name="f1", label="F1", lowest=0, highest=1)
AUC = Metric(name="auc", label="AUC", lowest=0, highest=1)
AVERAGE_PRECISION = Metric(name="average_precision", label="average precision", lowest=0, highest=1)
RMSE = Metric(name="rmse", label="RMSE", higher_is_better=False, lowest=0)
MAE = Metric(name="mae", label="MAE", higher_is_better=False, lowest=0)
MSE = Metric(name="mse", label="MSE", higher_is_better=False, lowest=0)
PERPLEXITY = Metric(name="perplexity", label="perplexity", higher_is_better=False, lowest=1)
R2 = Metric(name="r2", label="R²", highest=1)

METRICS = {
    metric.name: metric
    for metric in (LOSS, ACCURACY, BALANCED_ACCURACY, F1, AUC, AVERAGE_PRECISION, RMSE, MAE, R2)
}
"""A task adds those of its own."""
# The AUC and the average precision take every sample's probability of every class.
RANKING_METRICS = ("auc", "average_precision")
MOST_RANKED_CLASSES = 1000


def metrics_in(scores: Collection[str]) -> list[Metric]:
    """Those with these names, the loss last."""
    return sorted((each for each in METRICS.values() if each.name in scores), key=lambda each: each == LOSS)


def is_imbalanced(class_counts: Sequence[int]) -> bool:
    return bool(class_counts) and max(class_counts) > IMBALANCE_RATIO * min(class_counts)


def positive_class(class_counts: Sequence[int]) -> int | None:
    """Which of two classes F1 and average precision are about: the rare one, if any, or else the second."""
    if len(class_counts) != 2:
        return None
    return class_counts.index(min(class_counts)) if is_imbalanced(class_counts) else 1
