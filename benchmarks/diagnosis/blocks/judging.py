"""Plants each fault in a healthy twin, diagnoses both, and scores them on test samples that neither saw."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import fmean

import torch

import normlab
from benchmarks.diagnosis.blocks import models
from benchmarks.diagnosis.blocks.models import BATCH_SIZE, Recipe
from benchmarks.diagnosis.healthy import Part
from benchmarks.diagnosis.scoring import share
from normlab.diagnosis.measurements import Code

SICK_LOSS = 0.02
_TASKS = ("classes", "quantity", "padded", "text")


@dataclass(frozen=True)
class Fault:
    code: Code
    tuning: list[float]
    held_out: list[float]
    """Its strengths in each part."""
    tasks: tuple[str, ...] = _TASKS
    mixer: str | None = None
    deploy: str | None = None
    always_counts: bool = False
    """For one that the test score cannot show."""


FAULTS = {
    "unscaled drop": Fault("differs_in_eval", [0.5], [0.3, 0.6], ("quantity",)),
    "eval branch": Fault("differs_in_eval", [0.2], [0, 0.1, 4]),
    "attention bias": Fault("differs_in_eval", [0.5], [0.2, 1], ("classes", "quantity"), "attention"),
    "stale buffer": Fault("differs_in_eval", [1], [0.6, 1.5]),
    "batch statistics": Fault("batch_dependent", [2], [4, 8], ("classes", "quantity", "padded")),
    "squares overflow": Fault("precision_loss", [1000], [200, 3000], deploy="float16"),
    "eps rounds to 0": Fault("precision_loss", [1e-4], [3e-5, 1e-5], deploy="float16"),
    "stream overflows": Fault("precision_loss", [3e4], [2e4, 5e4], deploy="float16"),
    "groups too small": Fault("degenerate_norm", [2], [1, 2]),
    "eps too large": Fault("degenerate_norm", [1e4], [3e3, 1e5]),
    "norm over time": Fault("future_leak", [1], [2, 24], ("text",), "convolution", always_counts=True),
    "padding counted": Fault("padding_in_statistics", [1], [2, 24], ("padded",), always_counts=True),
    "collapse": Fault("did_not_learn", [3], [2, 5]),
}


@dataclass(frozen=True)
class Outcome:
    alarms: list[str]
    score: float
    repaired: float | None


def healthy_recipes(part: Part, seed: int) -> dict[str, list[Recipe]]:
    """By task. Only the held-out part has gated blocks and group norm."""
    random, is_held_out = Random(f"{part} {seed}"), part == "held-out"
    mixers = ["convolution", "attention", "mlp", *["gated"] * is_held_out]
    norms = ["layer", "rms", "own rms", *["group"] * is_held_out]
    return {
        task: [
            Recipe(
                task,
                mixers[number % len(mixers)],
                random.choice(norms),
                random.randrange(10**6),
                lr=random.choice([0.01, 0.02]),
                dropout=random.choice([0, 0.1, 0.2]),
                deploy=random.choice([None, None, "float16", "bfloat16"]),
            )
            for number in range(13 if is_held_out else 2)
        ]
        for task in _TASKS
    }


def cases(part: Part, seed: int) -> Iterator[tuple[Recipe, Recipe]]:
    """Each twin, and the same with a fault."""
    healthy, random = healthy_recipes(part, seed), Random(f"{part} {seed} faults")
    for name, fault in FAULTS.items():
        twins = [each for task in fault.tasks for each in healthy[task] if fault.mixer in (None, each.mixer)]
        for twin in random.sample(twins, 1 if part == "tuning" else 4):
            strength = random.choice(fault.tuning if part == "tuning" else fault.held_out)
            yield twin, replace(twin, fault=name, strength=strength, deploy=fault.deploy)


def outcome(recipe: Recipe, fashion_mnist: Path) -> Outcome:
    train, val, test = models.splits(recipe.task, fashion_mnist)
    model, dtype = models.trained(recipe, *train), getattr(torch, recipe.deploy or "float32")
    served = int(recipe.strength) if recipe.fault == "batch statistics" else 128
    loaders = (
        list(zip(x.split(size), y.split(size), strict=True))
        for (x, y), size in ((train, BATCH_SIZE), (val, served))
    )
    report = normlab.diagnose(model, *loaders, deploy=recipe.deploy, samples=512, progress=False)
    return Outcome(
        [finding.code for finding in report.findings if finding.severity != "info"],
        models.score(copy.deepcopy(model).to(dtype), *test, served, dtype),
        models.score(report.repaired(), *test, served, dtype) if report.repair else None,
    )


def report(part: Part, seed: int, fashion_mnist: Path) -> Iterator[str]:
    torch.set_num_threads(1)
    healthy = {
        each: outcome(each, fashion_mnist) for group in healthy_recipes(part, seed).values() for each in group
    }
    yield f"Healthy models with a warning: {share(bool(each.alarms) for each in healthy.values())}"
    yield from (f"False alarm: {recipe}: {each}" for recipe, each in healthy.items() if each.alarms)

    named, recovered, mild = defaultdict(list), defaultdict(list), 0
    for twin, recipe in cases(part, seed):
        fault, planted = FAULTS[recipe.fault], outcome(recipe, fashion_mnist)
        lost = healthy[twin].score - planted.score
        if lost < SICK_LOSS and not fault.always_counts:
            mild += 1
            continue
        is_named = planted.alarms[:1] == [fault.code]
        if not is_named:
            yield f"Missed: {recipe}: {planted}, against its twin's {healthy[twin].score:.3f}"
        for row in (recipe.fault, "**All**"):
            named[row].append(is_named)
            if planted.repaired is not None:
                recovered[row].append(min((planted.repaired - planted.score) / lost, 1))
    yield f"Planted faults that cost under 2 points: {mild}\n"
    yield "| Fault | Cause named first | Repaired | Share of the loss recovered |"
    yield "| --- | --- | --- | --- |"
    for row in sorted(named, key=lambda row: row == "**All**"):
        mean = f"{fmean(recovered[row]):.0%}" if recovered[row] else "–"
        yield f"| {row} | {share(named[row])} | {len(recovered[row])} | {mean} |"
