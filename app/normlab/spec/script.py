"""A spec with `script` in place of `dataset` and `network`, and its runs."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, ConfigDict, Field, JsonValue

from normlab.errors import Fault, Invalid
from normlab.limits import Limits
from normlab.spec.base import Count, CountOrZero, SpecModel, nearest
from normlab.spec.document import Document, clean_document
from normlab.spec.experiment import check_trials, sweep_points
from normlab.spec.faults import parse_as
from normlab.spec.model import Priority, Seeds, Sweep, Title
from normlab.spec.short_names import shorten
from normlab.spec.size import check_stored_size
from normlab.spec.sweep_faults import Point
from normlab.spec.tuning import DEFAULT_TRIALS, Range, Space, trial_budget

PARAMETERS = "script.parameters."
BUILT_IN_PLACEHOLDERS = ("seed", "output", "dataset")

_NAME = "[A-Za-z_][A-Za-z0-9_-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAME})\}}")  # ${NAME} is the shell's.


def _as_words(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


class Script(SpecModel):
    """A command, and the folder in which it runs."""

    model_config = ConfigDict(str_strip_whitespace=False)

    command: Annotated[list[str], BeforeValidator(_as_words), Field(min_length=1)]
    """The program and its arguments, with placeholders such as `{lr}` and `{seed}`. No shell reads it."""
    code: str = Field(min_length=1, max_length=64)
    """The `hash` of a zip that was sent to `POST /code`."""
    requirements: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    """A requirements file in that zip. By default its `uv.lock`, or else the worker's environment."""
    dataset: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """A stored dataset, of whose folder the script gets a copy."""
    parameters: dict[str, JsonValue] = Field(default={})
    """Those that are neither swept nor tuned."""


class ScriptResources(SpecModel):
    """What a script runs on."""

    nodes: Annotated[Count, Field(le=256)] | None = None
    """The workers on which `torchrun` starts it, once for each GPU. The other fields are for each of them."""
    gpus: Annotated[CountOrZero, Field(le=64)] = 0
    """The cards that it sees."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """The cores that it holds. By default one in an experiment of several runs, and else its worker's."""
    memory: Annotated[ByteSize, Field(gt=0, lt=2**62)] = ByteSize(1_000_000_000)
    """What has to be free before it starts, such as `4GB`. It may take more while there is room."""


class ScriptSpec(SpecModel):
    """An experiment that runs a user's own script. `sweep` and `tune` take the names of its parameters."""

    name: Title | None = None
    tags: list[str] = Field(default=[])
    notes: str = ""
    script: Script
    resources: ScriptResources = ScriptResources()
    priority: Priority = 0
    seeds: Seeds = Field(default=[0])
    sweep: Sweep = Field(default={})
    one_at_a_time: list[str] = Field(default=[], max_length=100)
    tune: Space = Field(default={})
    trials: Count = DEFAULT_TRIALS
    prune: bool = True

    @property
    def whole_numbers(self) -> set[str]:
        """The ranges that are searched in whole numbers."""
        return {name for name, each in self.tune.items() if isinstance(each, Range) and each.whole}

    def of_run(self, values: Mapping[str, JsonValue], seed: int) -> "ScriptSpec":
        script = self.script.model_copy(update={"parameters": {**self.script.parameters, **values}})
        alone = {
            "tags": [],
            "notes": "",
            "sweep": {},
            "one_at_a_time": [],
            "tune": {},
            "trials": DEFAULT_TRIALS,
        }
        return self.model_copy(update={"script": script, "seeds": [seed], **alone})

    def arguments(self, **folders: str) -> list[str]:
        """Of a run's spec. Braces around anything but a known name stay as they are."""
        values = {**self.script.parameters, "seed": self.seeds[0], **folders}

        def fill(placeholder: re.Match[str]) -> str:
            value = values.get(placeholder[1].lower(), placeholder[0])
            return value if isinstance(value, str) else json.dumps(value)

        return [_PLACEHOLDER.sub(fill, word) for word in self.script.command]


@dataclass(frozen=True)
class ScriptPlan:
    spec: ScriptSpec
    points: list[Point]
    trials: int
    """At each point."""
    warnings: list[Fault]


def is_script(document: Mapping[str, Any]) -> bool:
    return "script" in document


def plan_script(document: Document, limits: Limits) -> ScriptPlan:
    spec = parse_as(ScriptSpec, clean_document(document, limits))
    spec = spec.model_copy(
        update={
            "sweep": {
                name.removeprefix(PARAMETERS): list(map(_understood, values))
                for name, values in spec.sweep.items()
            },
            "tune": {
                name.removeprefix(PARAMETERS): list(map(_understood, each))
                if isinstance(each, list)
                else each
                for name, each in spec.tune.items()
            },
        }
    )
    _check_names(spec)
    points = sweep_points(spec, limits)
    check_trials(spec, len(points), limits)
    check_stored_size(spec, len(points), limits)
    if (size := spec.resources.memory) > limits.max_run_memory_bytes:
        message = f"{size:,} bytes are more than a run's {limits.max_run_memory_bytes:,}"
        raise Invalid.at("resources.memory", f"{message} (NORMLAB_MAX_RUN_MEMORY_BYTES)")
    trials = trial_budget(spec.tune, spec.whole_numbers, spec.trials) if spec.tune else 0
    return ScriptPlan(spec, points, trials, _unused(spec))


def _understood(value: JsonValue) -> JsonValue:
    """A YAML 1.1 reader takes 1e-3 for text."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9.]+e-?[0-9]{1,2}", value):
        with suppress(ValueError):
            return float(value)
    return value


def _check_names(spec: ScriptSpec) -> None:
    places: dict[str, Mapping[str, object]] = {
        "script.parameters": spec.script.parameters,
        "sweep": spec.sweep,
        "tune": spec.tune,
    }
    for place, names in places.items():
        for name in names:
            if name in BUILT_IN_PLACEHOLDERS:
                remedy = "list the seeds under seeds" if name == "seed" else "give yours another name"
                raise Invalid.at(f"{place}.{name}", f"{{{name}}} is normlab's own placeholder; {remedy}")
            if not re.fullmatch(_NAME, name):
                message = "is no parameter's name, which has letters, digits, _ and -"
                raise Invalid.at(f"{place}.{shorten(name)}", message)
    if both := sorted(spec.sweep.keys() & spec.tune.keys()):
        raise Invalid.at(f"tune.{shorten(both[0])}", "is swept too; either sweep it or tune it")

    known = {*BUILT_IN_PLACEHOLDERS, *(name for names in places.values() for name in names)}
    used = _placeholders(spec)
    if "dataset" in used and spec.script.dataset is None:
        raise Invalid.at("script.dataset", "is required, since the command has {dataset}")
    for word in spec.script.command:
        # Within a longer word, such as a line of Python, braces are likely the script's own.
        whole = re.fullmatch(rf"(?:[\w.-]+=)?\{{({_NAME})\}}", word)
        if whole and (name := whole[1].lower()) not in known:
            guess = nearest(name, known)
            remedy = f"did you mean {{{guess}}}?" if guess else "sweep it, tune it or set it"
            raise Invalid.at("script.command", f"{{{shorten(name)}}} has no value; {remedy}")


def _placeholders(spec: ScriptSpec) -> set[str]:
    return {name.lower() for word in spec.script.command for name in _PLACEHOLDER.findall(word)}


def _unused(spec: ScriptSpec) -> list[Fault]:
    """Runs that differ in what their script never reads would look like a tie."""
    varied = {name: (f"sweep.{name}", f"run.parameters[{name!r}]") for name in spec.sweep}
    varied |= {name: (f"tune.{name}", f"run.parameters[{name!r}]") for name in spec.tune}
    varied |= {"seed": ("seeds", "run.seed")} if len(spec.seeds) > 1 else {}
    used = _placeholders(spec)
    return [
        Fault(place=place, message=f"the command has no {{{name}}}, so the script has to read {source}")
        for name, (place, source) in varied.items()
        if name not in used
    ]
