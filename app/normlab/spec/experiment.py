"""From a document to its runs, each of them checked."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pydantic import JsonValue

from normlab.errors import Fault, Invalid, NotFound
from normlab.limits import Limits, setting_name
from normlab.scores.metrics import Metric
from normlab.spec.advice import run_warnings, uneven_steps_warning
from normlab.spec.checks import find_faults, training_faults
from normlab.spec.combinations import combinations, count_combinations
from normlab.spec.defaults import suited_to, with_shared_choices
from normlab.spec.document import Document, clean_document
from normlab.spec.facts import DataFacts
from normlab.spec.faults import Malformed, parse_spec
from normlab.spec.hidden_faults import with_hidden_faults
from normlab.spec.memory import Memory, estimate_memory, memory_fault
from normlab.spec.model import Expanding, Spec
from normlab.spec.network_plan import NORM_PLACE, NetworkPlan, TooManyLayers, plan_network
from normlab.spec.patch import apply_patch, overrides
from normlab.spec.presets.mlp import MLP
from normlab.spec.short_names import label_value, shorten
from normlab.spec.size import check_stored_size, limits_per_network, too_many_layers
from normlab.spec.sources import NO_WEIGHTS, Source, Weights, find_source, source_faults
from normlab.spec.sweep_faults import Findings, Point
from normlab.spec.tasks import task_of
from normlab.spec.training import total_steps
from normlab.spec.tuning import DEFAULT_TRIALS, Dimension, Range, trial_budget

_EXPANSIONS = ("seeds", "sweep", "one_at_a_time", "tune", "trials")
"""The keys that say which runs there are, and so are no part of any one of them."""
_LABELS = ("tags", "notes")
"""These are the experiment's alone too."""
_MOST_GUESSED_POINTS = 50
"""Looking for the faults behind a misspelling plans a point several times over."""


@dataclass(frozen=True)
class RunPlan:
    spec: Spec
    """Canonical: defaults filled in, one seed, no sweep. Tuned paths have a stand-in until they are tuned."""
    seed: int
    parameters: Point
    total_steps: int
    network: NetworkPlan
    metric: Metric
    memory: Memory
    point: int = 0
    """The index of its sweep point."""
    trials: int = 0
    """How many its point has before it can start."""


@dataclass(frozen=True)
class ExperimentPlan:
    spec: Spec
    runs: list[RunPlan]
    warnings: list[Fault]

    @property
    def memory_bytes(self) -> int:
        """Of the run that needs the most."""
        return max(run.memory.on(run.spec.resources.device) for run in self.runs)


def plan_experiment(
    document: Document,
    find_dataset: Callable[[str], DataFacts],
    limits: Limits,
    weights: Weights = NO_WEIGHTS,
) -> ExperimentPlan:
    """Raises `Invalid` unless every run can be trained. `find_dataset` raises `NotFound`."""
    document = clean_document(document, limits)
    try:
        return _plan_runs(document, find_dataset, limits, weights)
    except Malformed as refusal:
        plan = partial(_plan_runs, find_dataset=find_dataset, limits=limits, weights=weights)
        raise with_hidden_faults(refusal, document, plan) from None


def _plan_runs(
    document: Document, find_dataset: Callable[[str], DataFacts], limits: Limits, weights: Weights
) -> ExperimentPlan:
    spec = parse_spec(document)
    points = sweep_points(spec, limits)
    _check_swept_paths(spec)
    check_trials(spec, len(points), limits)
    _check_tuned_paths(spec)
    check_stored_size(spec, len(points), limits)
    per_network = limits_per_network(spec, len(points), limits)
    planner = _PointPlanner(document, find_dataset, per_network, weights)
    faults, warnings = Findings(spec, len(points)), Findings(spec, len(points))
    planned = []
    for index, point in enumerate(points):
        try:
            run, advice = _plan_tuned(planner, point, spec) if spec.tune else planner.plan(point)
        except TooManyLayers as error:
            faults.add(
                [too_many_layers(limits, per_network)] if per_network != limits else error.faults, point
            )
            break  # Each further point could take as long to refuse.
        except Invalid as error:
            faults.add(error.faults, point)
        else:
            planned.append(replace(run, point=index))
            warnings.add(advice, point)
    if found := faults.merged():
        raise Invalid(found)
    if len(metrics := sorted({run.metric.name for run in planned})) > 1:
        message = f"one metric ranks all runs, and these have {' and '.join(metrics)}; submit a spec for each"
        raise Invalid.at("sweep", message)
    planned = _without_twins(planned, points, warnings)
    uneven = uneven_steps_warning([(run.spec, run.total_steps) for run in planned])
    runs = [_seeded(run, seed) for run in planned for seed in spec.seeds]
    network = spec.network
    if any(path.strip().lower().startswith(NORM_PLACE) for path in (*spec.sweep, *spec.tune)):
        network = network.model_copy(update={"norm": network.norm})  # It counts as given, as in the runs.
    with suppress(Invalid):  # The sweep may replace a model or a run that does not exist.
        spec = spec.model_copy(update={"network": find_source(network, weights).network})
    spec = with_shared_choices(spec, [run.spec for run in planned])
    return ExperimentPlan(spec, runs, warnings.merged() + ([uneven] if uneven else []))


def _without_twins(planned: list[RunPlan], points: list[Point], warnings: Findings) -> list[RunPlan]:
    """Two spellings of one value, such as `batch_norm` and `{type: batch_norm}`, make one variant."""
    networks = {id(run.spec.network): run.spec.network for run in planned}
    texts = {key: network.model_dump_json() for key, network in networks.items()}
    distinct: dict[tuple[str, str], RunPlan] = {}
    for run in planned:
        key = texts[id(run.spec.network)], run.spec.model_dump_json(exclude={"network"})
        if (first := distinct.setdefault(key, run)) is not run:
            point, earlier = points[run.point], points[first.point]
            path = next(path for path in point if repr(point[path]) != repr(earlier[path]))
            message = f"is the same as {shorten(label_value(earlier[path]))} before it, and is trained once"
            warnings.add([Fault(place=path, message=message)], point)
    return list(distinct.values())


def document_of_run(document: Document, patch: Point, seed: int) -> Document:
    """One run of an experiment, as an experiment of its own."""
    return {**apply_patch(_without_expansions(document), patch), "seeds": [seed]}


def settled_in(run: Spec, tuned: Iterable[str]) -> Point:
    """What a waiting run says of its network that the document left open, and that its trials must share."""
    network, settled = run.network, Point()
    if network.start_from:
        settled["network.start_from.ref"] = network.start_from.ref
    is_biased = getattr(network.preset, "bias", None) is True
    if is_biased and not any(overrides(path, "network.preset.bias") for path in tuned):
        settled["network.preset.bias"] = True
    # On a table, a bare `preset: mlp` meant a plain network in release 0.2.0.
    preset, layers = network.preset, "network.preset.hidden_channels"
    is_tuned = any(overrides(path, layers) or path.startswith(layers) for path in tuned)
    if isinstance(preset, MLP) and not preset.is_for_tables and not is_tuned:
        settled[layers] = list(preset.hidden_channels)
    return settled


def whole_number_paths(space: Mapping[str, Dimension], point: Point, spec: Spec) -> set[str]:
    """Those that take only whole numbers. `spec` is a run's at this point, with a value at each path."""
    return {
        path
        for path, values in space.items()
        if (isinstance(values, Range) and values.whole) or isinstance(_value_at(path, point, spec), int)
    }


def _without_expansions(document: Document) -> Document:
    return {key: value for key, value in document.items() if key not in _EXPANSIONS + _LABELS}


def _seeded(run: RunPlan, seed: int) -> RunPlan:
    return replace(run, spec=run.spec.model_copy(update={"seeds": [seed]}), seed=seed)


def sweep_points(spec: Expanding, limits: Limits) -> list[Point]:
    if len(spec.seeds) * count_combinations(spec.sweep, spec.one_at_a_time) > limits.max_runs_per_experiment:
        raise Invalid.at(
            "sweep" if spec.sweep else "seeds",
            f"an experiment may have {limits.max_runs_per_experiment:,} runs, counting each seed at each "
            f"sweep point ({setting_name('max_runs_per_experiment')}); split it",
        )
    for path, values in spec.sweep.items():
        _refuse_repeats(f"sweep.{shorten(path)}", values)
    return list(combinations(spec.sweep, spec.one_at_a_time))


def _check_swept_paths(spec: Spec) -> None:
    for path in spec.sweep:
        place = f"sweep.{shorten(path)}"
        if path.partition(".")[0] in ("seed", "seeds", "sweep"):
            raise Invalid.at(place, "cannot be swept; list the seeds under the top-level key seeds")
        if path.partition(".")[0] in _EXPANSIONS:
            raise Invalid.at(place, "cannot be swept, since every point is tuned alike")
        if path.partition(".")[0] in _LABELS:
            raise Invalid.at(place, "cannot be swept, since it belongs to the whole experiment")


def _refuse_repeats(place: str, values: list[JsonValue]) -> None:
    value, repeats = Counter(json.dumps(value, sort_keys=True) for value in values).most_common(1)[0]
    if repeats > 1:
        raise Invalid.at(place, f"{shorten(label_value(json.loads(value)))} is listed twice; keep one")


def check_trials(spec: Expanding, points: int, limits: Limits) -> None:
    if not spec.tune:
        if spec.trials != DEFAULT_TRIALS:
            raise Invalid.at("trials", "has nothing to try; say what to search under tune, or remove it")
        return
    most = limits.max_runs_per_experiment
    listed = sum(2 if isinstance(values, Range) else len(values) for values in spec.tune.values())
    for place, count, what in (("trials", spec.trials, "trials"), ("tune", listed, "values to tune")):
        if points * count > most:
            limit = setting_name("max_runs_per_experiment")
            raise Invalid.at(place, f"an experiment may have {most:,} {what} over all its points ({limit})")
    for path, values in spec.tune.items():
        if isinstance(values, list):
            _refuse_repeats(f"tune.{shorten(path)}", values)


def _check_tuned_paths(spec: Spec) -> None:
    for path in spec.tune:
        place = f"tune.{shorten(path)}"
        if path.partition(".")[0] not in ("network", "training") or overrides(path, "training.metric"):
            raise Invalid.at(
                place, "cannot be tuned; tune a path under network or training, but not the metric"
            )
        if path == "network" or path.split(".")[:2] in (["network", "pretrained"], ["network", "start_from"]):
            raise Invalid.at(
                place, "cannot be tuned, since it says which weights a run starts from; sweep it"
            )
        if swept := next((each for each in spec.sweep if overrides(path, each)), None):
            raise Invalid.at(place, f"would undo the sweep over {shorten(swept)}; either sweep it or tune it")


def _plan_tuned(planner: "_PointPlanner", point: Point, spec: Spec) -> tuple[RunPlan, list[Fault]]:
    """Checks each listed value and both ends of each range. A warning counts if no value avoids it."""
    candidates: dict[str, list[JsonValue]] = {
        path: [values.low, values.high] if isinstance(values, Range) else values
        for path, values in spec.tune.items()
    }
    first = {path: values[0] for path, values in candidates.items()}
    run, advice = planner.plan(point | first)
    for path, values in candidates.items():
        for value in values[1:]:
            places = {fault.place for fault in planner.plan(point | first | {path: value})[1]}
            advice = [fault for fault in advice if fault.place in places]
    trials = trial_budget(spec.tune, whole_number_paths(spec.tune, point, run.spec), spec.trials)
    return replace(run, parameters={path: run.parameters[path] for path in point}, trials=trials), advice


class _PointPlanner:
    """Points that share a dataset or a network share the work on it."""

    def __init__(
        self, document: Document, find_dataset: Callable[[str], DataFacts], limits: Limits, weights: Weights
    ) -> None:
        self._base = _without_expansions(document)
        self._find_dataset = find_dataset
        self._limits = limits
        self._weights = weights
        self._datasets: dict[str, DataFacts] = {}
        self._sources: dict[str, Source] = {}
        self._plans: dict[tuple[str, str], NetworkPlan] = {}
        self._guesses = 0

    def plan(self, point: Point) -> tuple[RunPlan, list[Fault]]:
        document = apply_patch(self._base, point)
        try:
            return self._plan(document, point)
        except Malformed as refusal:
            self._guesses += 1
            if self._guesses > _MOST_GUESSED_POINTS:
                raise
            raise with_hidden_faults(refusal, document, self._plan_guess) from None

    def _plan_guess(self, document: Document) -> object:
        """Apart from the true points, which must not share its work."""
        return _PointPlanner(document, self._find_dataset, self._limits, self._weights)._plan(document, {})

    def _plan(self, document: Document, point: Point) -> tuple[RunPlan, list[Fault]]:
        variant = repr([value for path, value in point.items() if path.startswith("network")])
        if variant not in self._sources:
            self._sources[variant] = find_source(parse_spec(document).network, self._weights)
        source = self._sources[variant]
        spec = parse_spec({**document, "network": source.network})
        facts = self._facts(spec.dataset).in_folds(spec.training.folds)
        facts = facts.in_windows(spec.network.context)
        spec = suited_to(spec, facts)
        if (variant, spec.dataset) not in self._plans:
            self._plans[variant, spec.dataset] = self._plan_network(spec, facts, source)
        network = self._plans[variant, spec.dataset]
        if faults := [*source_faults(source, network, facts), *find_faults(spec, network, facts)]:
            raise Invalid(faults)
        memory = estimate_memory(spec, network, facts)
        if fault := memory_fault(spec, memory, self._limits):
            raise Invalid([fault])
        parameters = {path: _as_understood(path, point, spec) for path in point}
        steps = total_steps(spec.training, facts.train_rows)
        metric = task_of(facts).deciding_metric(spec.training, facts)
        run = RunPlan(spec, spec.seeds[0], parameters, steps, network, metric, memory)
        return run, list(run_warnings(spec, source, network, facts))

    def _plan_network(self, spec: Spec, facts: DataFacts, source: Source) -> NetworkPlan:
        try:
            return plan_network(spec.network, facts, self._limits, source.architecture)
        except TooManyLayers:
            raise
        except Invalid as refusal:
            raise Invalid([*refusal.faults, *training_faults(spec, facts)]) from None

    def _facts(self, name: str) -> DataFacts:
        if name not in self._datasets:
            try:
                self._datasets[name] = self._find_dataset(name)
            except NotFound as error:
                raise Invalid.at("dataset", str(error)) from None
        return self._datasets[name]


def _as_understood(path: str, point: Point, spec: Spec) -> JsonValue:
    """A number that arrived as text, as "1e-3" does from a YAML 1.1 reader, is reported as the number."""
    if not isinstance(value := point[path], str):
        return value
    number = _value_at(path, point, spec)
    return number if isinstance(number, int | float) and math.isfinite(number) else value


def _value_at(path: str, point: Point, spec: Spec) -> object:
    node: object = spec
    parts = path.strip().lower().split(".")
    for depth, part in enumerate(parts):
        if isinstance(node, list | tuple):
            # The point may have removed items from this list.
            places = (".".join([*parts[:depth], str(index)]) for index in range(int(part) + 1))
            *before, is_kept = (point.get(place, ...) is not None for place in places)
            node = node[sum(before)] if is_kept and sum(before) < len(node) else None
        else:
            node = getattr(node, part, None)
    return node
