"""What a score is called, which way is better, and how it is shown."""

import math

from normlab.records import Record


class Metric(Record, frozen=True):
    name: str
    label: str
    """The name as a sentence has it, such as "balanced accuracy"."""
    higher_is_better: bool = True
    lowest: float = -math.inf
    highest: float = math.inf
    percent: bool = False
    """Whether it is a fraction that people read as a percentage."""

    def gain(self, before: float, after: float) -> float:
        """Positive where `after` is the better."""
        return after - before if self.higher_is_better else before - after

    def clip(self, value: float) -> float:
        return min(max(value, self.lowest), self.highest)

    def show(self, value: float, decimals: int = 2) -> str:
        return f"{value:.{decimals}%}" if self.percent else f"{value:,.{decimals + 2}g}"

    def show_difference(self, difference: float, decimals: int = 2) -> str:
        return f"{100 * difference:.{decimals}f} points" if self.percent else self.show(difference, decimals)


ACCURACY = Metric(name="accuracy", label="accuracy", lowest=0, highest=1, percent=True)
LOSS = Metric(name="loss", label="loss", higher_is_better=False, lowest=0)
RMSE = Metric(name="rmse", label="RMSE", higher_is_better=False, lowest=0)
