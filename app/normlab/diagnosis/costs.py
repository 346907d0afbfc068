"""What a fault costs in accuracy, and how findings say so."""

from dataclasses import dataclass

from normlab.diagnosis.findings import Severity

_GRAVE = 0.10
# A difference of fewer validation samples than this is luck.
_FEWEST_SAMPLES = 5


@dataclass(frozen=True)
class Cost:
    """Two accuracies on the same samples: one with the fault, and one without it."""

    with_fault: float
    without: float
    samples: int

    @property
    def accuracy(self) -> float:
        return self.without - self.with_fault

    def exceeds(self, accuracy: float) -> bool:
        return self.accuracy >= accuracy and round(self.accuracy * self.samples) >= _FEWEST_SAMPLES

    @property
    def severity(self) -> Severity:
        return "error" if self.exceeds(_GRAVE) else "warning"

    def sentence(self, cure: str) -> str:
        scores = f"the model scores {self.with_fault:.1%} as it is, and {self.without:.1%} {cure}."
        if self.accuracy < 0.005:
            return f"It costs no accuracy in this run: {scores}"
        return f"It costs {100 * self.accuracy:.1f} points of accuracy: {scores}"
