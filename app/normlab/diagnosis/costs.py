"""What a fault costs, whether chance explains it, and how findings say so."""

import math
from dataclasses import dataclass
from statistics import fmean

from normlab.diagnosis.findings import Severity
from normlab.diagnosis.measurements import Measurements, Trial

# The sizes of costs, in points of accuracy.
NOTABLE = 0.015
GRAVE = 0.10

# A difference of fewer labels than this is luck.
_FEWEST_SAMPLES = 5
# An error rate of a third that grows by 3% has lost one point, and so has any score without a scale.
_POINTS_PER_RELATIVE_CHANGE = 1 / 3
_ON_TRAINING_DATA = ("train", "train_batch")


@dataclass(frozen=True)
class Cost:
    """Two scores: one with the fault, and one without it."""

    measured: Measurements
    with_fault: Trial
    without: Trial

    @property
    def gain(self) -> float:
        """What undoing the fault brings, in the metric's units."""
        before, after = self._values
        if math.isfinite(before) and math.isfinite(after):
            return self.measured.metric.gain(before, after)
        return math.inf if math.isfinite(after) else -math.inf if math.isfinite(before) else 0

    @property
    def chance(self) -> float | None:
        """The gain that luck in the choice of samples passes once in 40 times, by the jackknife.

        Null for the measurements of 0.1.0, which have no replicates.
        """
        before, after = (self.measured.scores[each].replicates for each in (self.with_fault, self.without))
        if not before or not after:
            return None
        same_samples = (self.with_fault in _ON_TRAINING_DATA) == (self.without in _ON_TRAINING_DATA)
        if same_samples and len(before) == len(after):
            variance = _jackknife_variance([b - a for a, b in zip(before, after, strict=True)])
        else:
            variance = _jackknife_variance(before) + _jackknife_variance(after)
        return _student_quantile(min(len(before), len(after)) - 1) * math.sqrt(variance)

    @property
    def is_beyond_chance(self) -> bool:
        if self.measured.metric.name == "accuracy" and (
            self.gain * self.measured.val_samples * self.measured.labels_per_sample < _FEWEST_SAMPLES - 0.5
        ):
            return False
        return self.gain == math.inf or self.gain > (self.chance or 0)

    def exceeds(self, size: float) -> bool:
        return self.is_beyond_chance and self._size(self.gain) >= size

    def may_reach(self, size: float) -> bool:
        """Whether the samples are too few to rule a cost of this size out."""
        return self.gain > -size if self.chance is None else self._size(self.gain + self.chance) >= size

    @property
    def severity(self) -> Severity:
        return "error" if self.exceeds(GRAVE) else "warning"

    @property
    def evidence(self) -> dict[str, float]:
        return {"cost": self.gain}

    def sentence(self, cure: str, fault: str = "as it is") -> str:
        metric, show = self.measured.metric, self.measured.show
        if self.gain == math.inf:
            return f"The model has no finite score {fault}, and scores {show(self.without)} {cure}."
        scores = f"the model scores {show(self.with_fault)} {fault}, and {show(self.without)} {cure}."
        if self._size(self.gain) < 0.005:
            return f"It costs no {metric.label} here: {scores}"
        if not self.is_beyond_chance:
            return f"On {self.measured.val_samples:,} samples, chance can explain the difference: {scores}"
        return f"It costs {metric.show_difference(self.gain, 1)} of {metric.label}: {scores}"

    @property
    def _values(self) -> tuple[float, float]:
        return self.measured.scores[self.with_fault].value, self.measured.scores[self.without].value

    def _size(self, gain: float) -> float:
        if self.measured.metric.highest == 1 or not math.isfinite(gain):
            return gain
        return _POINTS_PER_RELATIVE_CHANGE * gain / (max(map(abs, self._values)) or 1)


def cost_of(measured: Measurements, with_fault: Trial, without: Trial) -> Cost | None:
    """Null unless both trials were made."""
    return Cost(measured, with_fault, without) if {with_fault, without} <= measured.scores.keys() else None


def _jackknife_variance(replicates: list[float]) -> float:
    finite = [each for each in replicates if math.isfinite(each)]
    if len(finite) < 2:
        return math.inf
    mean = fmean(finite)
    return (len(finite) - 1) * fmean((each - mean) * (each - mean) for each in finite)


def _student_quantile(freedom: int) -> float:
    """Of 97.5%, to within 1%. SciPy's would add a third to the memory of an API that only shows runs."""
    return 1.96 + 2.4 / freedom + 3.1 / freedom**2 + 5.2 / freedom**4 if freedom else math.inf
