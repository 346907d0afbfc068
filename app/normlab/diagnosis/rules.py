"""From measurements to findings."""

from typing import TYPE_CHECKING

from normlab.diagnosis.findings import Diagnosis
from normlab.diagnosis.measurements import Measurements

if TYPE_CHECKING:
    from normlab.spec import Spec


def diagnose(spec: "Spec", measurements: Measurements) -> Diagnosis:
    return Diagnosis(accuracy=measurements.accuracy, findings=[])
