"""Whether a label made of numbers is a quantity, or holds the codes of classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.labels import FEW_CLASSES, are_too_many_classes
from normlab.datasets.names import word_set, words_of
from normlab.errors import Invalid
from normlab.spec.training import TaskName

CLASS_WORDS = word_set(
    "category character class classes cls cluster code diagnosis digit genre id kind letter postcode "
    "species state status topic type zip zipcode"
)
QUANTITY_WORDS = word_set(
    "age amount area cnt cost count counts days distance duration fare goals height hours income length "
    "mass minutes months price qty quantity rent revenue salary sales seconds size speed temperature "
    "total visits volume wage weeks weight width years"
)
# What programs call a column of class indices, but also any column that is to be predicted.
NEUTRAL_NAMES: tuple[list[str], ...] = (["label"], ["labels"], ["target"], ["y"], [])
FEW_VALUES = 10
MOST_CODES = 50


def choose_task(numbers: NDArray[Any], name: str = "", unit: str = "") -> tuple[TaskName, list[str]]:
    """The task, and the decision in words unless there was none to make. Arrays' labels have no `name`."""
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if len(values) <= 2:
        return "classification", []
    if len(values) > FEW_CLASSES and (values != np.floor(values)).any():
        return "regression", []
    subject = f"{name!r} has" if name else "The labels have"
    seen = f"{subject} {len(values):,} values from {values[0]:.7g} to {values[-1]:.7g}"
    match _is_quantity(values, counts, words_of(name), unit):
        case True:
            return "regression", [
                f"{seen}, and they are predicted as a quantity. For classes, set `task` to classification."
            ]
        case False:
            return "classification", [
                f"{seen}, and each is a class. To predict a quantity, set `task` to regression."
            ]
    raise Invalid.at(
        "task",
        f"{seen}. They could be a quantity, or the codes of classes. "
        "Set `task` to regression or classification.",
    )


def _is_quantity(values: NDArray[Any], counts: NDArray[np.intp], words: list[str], unit: str) -> bool | None:
    if unit or (values != np.floor(values)).any():
        return True
    # The last word says what a name is: a price class is a class, and a class count a count.
    for word in reversed(words):
        if word in CLASS_WORDS and not are_too_many_classes(len(values), counts.sum()):
            return False
        if word in QUANTITY_WORDS:
            return True
    if words[:2] == ["number", "of"] or (len(words) > 1 and words[0] in ("n", "num")):
        return True
    fill = len(values) / (float(values[-1]) - float(values[0]) + 1)
    if are_too_many_classes(len(values), counts.sum()):
        return True
    if words in NEUTRAL_NAMES and values[0] in (0, 1) and fill == 1 and (not words or counts.min() > 2):
        return False
    if len(values) <= FEW_VALUES:
        return bool(len(values) > 5 and values[0] == 0 and _tapers(counts))
    if values[0] in (0, 1) and fill >= 0.9:
        is_named_as_codes = words in NEUTRAL_NAMES or len(values) <= MOST_CODES
        return True if _tapers(counts) else False if is_named_as_codes and not _is_smooth(counts) else None
    is_like_codes = fill < 0.5 and len(values) <= MOST_CODES and counts.min() >= 5 and not _is_smooth(counts)
    return None if is_like_codes else True


def _is_smooth(counts: NDArray[np.intp]) -> bool:
    """Neighbouring amounts are about as common as each other. Neighbouring codes have nothing in common."""
    logs = np.log(counts) - np.log(counts).mean()
    return bool(logs[1:] @ logs[:-1] > (0.5 if len(counts) > FEW_VALUES else 0.25) * (logs @ logs))


def _tapers(counts: NDArray[np.intp]) -> bool:
    """As counts do, whose highest values are the rarest."""
    return _is_smooth(counts) and bool(
        counts[-1] <= max(2, counts.max() / 50) and counts.max() > 5 * counts[-1]
    )
