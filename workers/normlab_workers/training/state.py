"""All that a run needs to go on to the same bits. The data's order follows from the seed and the step."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from normlab.records import CheckpointRef, Record, Scores
from normlab_workers.models.files import Tensors, read_tensors, write_tensors
from normlab_workers.models.weights import Checkpoint
from normlab_workers.runtime.failures import CannotTrain

STATE_FILE = "state.safetensors"
STATE_VERSION = 3


class ValidationHistory(Record):
    latest_step: int = 0
    latest: Scores = Scores()
    best_step: int = 0
    best: Scores = Scores()
    score_to_beat: float | None = None
    since_improvement: int = 0
    """Validations in a row that early stopping counts as no progress."""
    checks: list[float] = Field(default_factory=list)
    """A trial's best score so far, at each step at which it could have been pruned."""
    is_pruned: bool = False


class Position(Record):
    step: int
    training_seconds: float
    validation: ValidationHistory
    activation_bytes: int | None = None


@dataclass(frozen=True)
class State:
    position: Position
    sections: dict[str, Tensors]
    """The tensors of each part of the run, by its name."""


@dataclass(frozen=True)
class Snapshot:
    state: State
    checkpoints: dict[CheckpointRef, Checkpoint]


def write_state(folder: Path, state: State) -> None:
    tensors = {
        f"{section}/{key}": tensor for section, part in state.sections.items() for key, tensor in part.items()
    }
    write_tensors(
        folder / STATE_FILE,
        tensors,
        {"position": state.position.model_dump_json(round_trip=True)},
        STATE_VERSION,
    )


def read_state(folder: Path) -> State:
    try:
        tensors, metadata = read_tensors(folder / STATE_FILE, STATE_VERSION)
    except ValueError as error:
        raise CannotTrain(f"The run cannot resume: {error}") from error
    sections: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        section, _, key = name.partition("/")
        sections.setdefault(section, {})[key] = tensor
    position = json.loads(metadata["position"])
    if metadata["format_version"] == "1":
        _upgrade_version_1(position, sections)
    return State(Position.model_validate(position), sections)


def _upgrade_version_1(position: dict[str, Any], sections: dict[str, Tensors]) -> None:
    """It knew only accuracy, and AdamW counted its steps once for each group of parameters."""
    position["validation"]["score_to_beat"] = position["validation"].pop("accuracy_to_beat")
    for scores in (position["validation"]["latest"], position["validation"]["best"]):
        scores["val"] = {
            name: scores[f"val_{name}"] for name in ("loss", "accuracy") if scores[f"val_{name}"] is not None
        }
    sections["train_score"] = sections.pop("accuracy")
    optimizer = sections.get("optimizer", {})
    for group, name, index in [key.split(".") for key in optimizer]:
        if name == "exp_avg":
            optimizer[f"{group}.step.{index}"] = optimizer[f"{group}.step.0"]
