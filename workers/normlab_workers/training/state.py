"""All that a run needs to go on to the same bits. The data's order follows from the seed and the step."""

from dataclasses import dataclass
from pathlib import Path

from normlab.records import Record, Scores
from normlab_workers.models.files import Tensors, read_tensors, write_tensors
from normlab_workers.runtime.failures import CannotTrain

STATE_FILE = "state.safetensors"
STATE_VERSION = 1


class ValidationHistory(Record):
    latest_step: int = 0
    latest: Scores = Scores()
    best_step: int = 0
    best: Scores = Scores()
    accuracy_to_beat: float = -1.0
    since_improvement: int = 0
    """Validations in a row that early stopping counts as no progress."""


class Position(Record):
    step: int
    training_seconds: float
    validation: ValidationHistory


@dataclass(frozen=True)
class State:
    position: Position
    sections: dict[str, Tensors]
    """The tensors of each part of the run, by its name."""


def write_state(folder: Path, state: State) -> None:
    tensors = {
        f"{section}/{key}": tensor for section, part in state.sections.items() for key, tensor in part.items()
    }
    write_tensors(folder / STATE_FILE, tensors, {"position": state.position.model_dump_json()}, STATE_VERSION)


def read_state(folder: Path) -> State:
    try:
        tensors, metadata = read_tensors(folder / STATE_FILE, STATE_VERSION)
    except ValueError as error:
        raise CannotTrain(f"The run cannot resume: {error}") from error
    sections: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        section, _, key = name.partition("/")
        sections.setdefault(section, {})[key] = tensor
    return State(Position.model_validate_json(metadata["position"]), sections)
