"""What a comparison does with each parameter that varies."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, get_args

from pydantic import BaseModel, Field, JsonValue

from normlab.errors import Invalid
from normlab.spec import label_point, label_value
from normlab.spec.input_norms import INPUT_NORM_PLACE
from normlab.spec.norms import NORMS
from normlab.spec.short_names import shorten

Point = Mapping[str, JsonValue]
Role = Literal["compare", "best", "separate"]
ROLES: tuple[Role, ...] = get_args(Role)

# Their values are scored on different samples.
ALWAYS_SEPARATE = ("dataset", "training.folds")

# A tracked run names its own parameters, so these have the usual spellings beside the spec's.
_BETWEEN_PARAMETERS = re.compile(r", (?![^(]*\))")  # and not between a value's own options
_LEARNING_RATE_NAMES = {"lr", "learning_rate"}
_BEST_NAMES = {*_LEARNING_RATE_NAMES, "optimizer", "weight_decay", "warmup_steps"}
_DATA_NAME = re.compile("dataset(_name)?|data(_dir|_path)?|task|folds?")
_BUDGET_NAME = re.compile(
    "(per_device_|per_gpu_)?(train_|global_|micro_)?(batch(_?size)?|bs|bsz)"
    "|(max_|num_|n_|total_)?(train_)?(steps|epochs|iters)|ranks|world_size"
)


class RoleRequest(BaseModel):
    """The parameters whose role the user states, each by its path or by the end of it."""

    compare: list[str] = Field(default_factory=list, description="Parameters whose values are compared.")
    best: list[str] = Field(
        default_factory=list, description="Parameters of which each variant takes its best value."
    )
    separate: list[str] = Field(
        default_factory=list, description="Parameters with a separate comparison for each value."
    )

    def by_path(self, paths: Sequence[str]) -> dict[str, Role]:
        stated: dict[str, Role] = {}
        for role in ROLES:
            for name in getattr(self, role):
                path = _path_named(name, paths, role)
                if stated.setdefault(path, role) != role:
                    raise Invalid.at(role, f"{shorten(path)} is also under {stated[path]}; give it one role")
                if path in ALWAYS_SEPARATE and role != "separate":
                    raise Invalid.at(
                        role, f"each value of {path} is scored on other samples, so it stays separate"
                    )
        return stated


def assign_roles(points: Sequence[Point], request: RoleRequest) -> dict[str, Role]:
    """Whatever varies is compared, unless it is known or stated to be something else."""
    stated = request.by_path(list(points[0]))
    varied = [path for path in points[0] if _count(points, [path]) > 1]
    roles = {path: stated.get(path) or _usual_role(path) for path in varied}
    # A sweep of nothing but batch sizes, or learning rates, is about those.
    for spare in ("separate", "best"):
        separate = paths_with(roles, "separate")
        if _count(points, separate + paths_with(roles, "compare")) > _count(points, separate):
            break
        for path in varied:
            if roles[path] == spare and path not in stated and not _DATA_NAME.fullmatch(_end(path)):
                roles[path] = "compare"
    return roles


def paths_with(roles: Mapping[str, Role], role: Role) -> list[str]:
    return [path for path in roles if roles[path] == role]


def norm_type(value: JsonValue) -> str | None:
    name = value.get("type") if isinstance(value, dict) else value
    return name if isinstance(name, str) and name in NORMS else None


def name_of(point: Point) -> str:
    """A norm on its own needs no "norm=" before it."""
    values = list(point.values())
    is_norm = len(values) == 1 and norm_type(values[0]) and INPUT_NORM_PLACE not in point
    return label_value(values[0]) if is_norm else label_point(point)


def spoken(label: str) -> str:
    """Such as "no normalization (robust input scaling)", since "none is best" reads as "nothing is"."""
    parts = _BETWEEN_PARAMETERS.split(label)
    if len(parts) == 1 or not (norms := [part for part in parts if part.startswith("norm=")]):
        return "no normalization" if label == "none" else label
    others = [_spoken_scaling(part) for part in parts if part not in norms]
    return f"{spoken(norms[0].removeprefix('norm='))} ({', '.join(others)})"


def _spoken_scaling(part: str) -> str:
    name, _, value = part.partition("=")
    return f"{'no' if value == 'none' else value} input scaling" if name == "input_norm" else part


def is_learning_rate(path: str) -> bool:
    return _end(path) in _LEARNING_RATE_NAMES


def key_of(point: Point, paths: Iterable[str]) -> str:
    return json.dumps([point[path] for path in paths], sort_keys=True)


def grouped(indices: Iterable[int], key: Callable[[int], str]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index in indices:
        groups.setdefault(key(index), []).append(index)
    return list(groups.values())


def _usual_role(path: str) -> Role:
    if not _BEST_NAMES.isdisjoint(path.lower().split(".")):
        return "best"
    return "separate" if _DATA_NAME.fullmatch(_end(path)) or _BUDGET_NAME.fullmatch(_end(path)) else "compare"


def _path_named(name: str, paths: Sequence[str], place: str) -> str:
    found = [name] if name in paths else [path for path in paths if path.endswith(f".{name}")]
    if len(found) != 1:
        known = shorten(", ".join(found or paths), 300) or "it has none"
        raise Invalid.at(place, f"{shorten(name)} does not name one parameter of this experiment: {known}")
    return found[0]


def _end(path: str) -> str:
    return path.rpartition(".")[2].lower()


def _count(points: Sequence[Point], paths: list[str]) -> int:
    return len({key_of(point, paths) for point in points})
