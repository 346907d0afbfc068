"""Diagnoses each model from its loaders, and scores it and its repairs on test images that neither saw."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
from rich.progress import track
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, TensorDataset

import normlab
from benchmarks.diagnosis.healthy import Part
from benchmarks.diagnosis.loops import models
from benchmarks.diagnosis.loops.cases import Case, States, cases, healthy_recipes
from benchmarks.diagnosis.loops.models import PRETRAINED, Data, Recipe
from benchmarks.diagnosis.scoring import share

SICK_LOSS, MILD_LOSS = 0.02, 0.10
_TEST_BATCH = 100


@dataclass(frozen=True)
class Verdict:
    case: Case
    alarms: list[str]
    twin: float
    planted: float
    train_mode: float
    repaired: float
    update_bn: float

    @property
    def lost(self) -> float:
        return self.twin - self.planted

    @property
    def is_named(self) -> bool:
        return self.alarms[:1] == [self.case.code]

    @property
    def curable(self) -> float:
        """What train mode keeps of the twin's score and eval mode loses. Adapting is left to the user."""
        return 0 if self.case.shift else min(self.twin, self.train_mode) - self.planted

    def recovered(self, score: float) -> float:
        return min((score - self.planted) / self.curable, 1)


@dataclass(frozen=True)
class Bench:
    scratch: Path
    fashion_mnist: Path
    _twin_scores: dict[Recipe, float] = field(default_factory=dict)

    def report(self, part: Part, seed: int) -> Iterator[str]:
        recipes = list(healthy_recipes(part, seed))
        healthy = {each: self._alarms(each) for each in track(recipes, "Healthy models")}
        verdicts = [self._judge(case) for case in track(list(cases(part, seed)), "Planted faults")]
        yield from _table([each for each in verdicts if each.lost >= SICK_LOSS])
        yield f"\nHealthy models with a warning: {share(map(bool, healthy.values()))}"
        yield f"Planted faults that cost under 2 points: {sum(each.lost < SICK_LOSS for each in verdicts)}"
        for name in ("repaired", "update_bn"):
            harm = max(each.planted - getattr(each, name) for each in verdicts)
            yield f"The most that {name} lost: {100 * harm:.1f} points"
        yield from (
            f"False alarm: {recipe}: {', '.join(alarms)}" for recipe, alarms in healthy.items() if alarms
        )
        for each in verdicts:
            is_uncured = each.curable >= SICK_LOSS and each.recovered(each.repaired) < 0.8
            if each.lost >= SICK_LOSS and (is_uncured or not each.is_named):
                scores = f"twin {each.twin:.1%}, planted {each.planted:.1%}, train mode {each.train_mode:.1%}"
                where = f"{each.case.recipe.model}, {each.case.fault}"
                yield f"Missed: {where}: {scores}, repaired {each.repaired:.1%}: {each.alarms}"

    def trained(self, recipe: Recipe) -> tuple[nn.Module, States]:
        path = self.scratch / "loops" / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(models.train(recipe, self._splits(recipe)[0]), path)
        model, states = models.build(recipe).eval(), torch.load(path)
        model.load_state_dict(states["final"])
        return model, states

    def planted(self, case: Case) -> tuple[nn.Module, Data, Data]:
        """With its validation and test data."""
        model, states = self.trained(case.recipe)
        if case.damage:
            case.damage(model, states)
        _, val, test = self._splits(case.recipe)
        return (
            (model, val.changed(case.shift), test.changed(case.shift)) if case.shift else (model, val, test)
        )

    def diagnose(self, model: nn.Module, recipe: Recipe, val: Data) -> normlab.Report:
        by_class = val.classes.argsort(stable=True)  # as an ImageFolder gives them
        val_loader = DataLoader(TensorDataset(val.x[by_class], val.y[by_class]), 64)
        return normlab.diagnose(
            model, self._loader(recipe), val_loader, samples=_samples(recipe), progress=False
        )

    def _alarms(self, recipe: Recipe) -> list[str]:
        return _alarms(self.diagnose(self.trained(recipe)[0], recipe, self._splits(recipe)[1]))

    def _judge(self, case: Case) -> Verdict:
        recipe, (model, val, test) = case.recipe, self.planted(case)
        report, updated = self.diagnose(model, recipe, val), copy.deepcopy(model)
        update_bn(islice(self._loader(recipe), _samples(recipe) // recipe.batch_size), updated)
        served = _TEST_BATCH if recipe.tracks_statistics else 1
        return Verdict(
            case,
            _alarms(report),
            twin=self._twin_score(case.twin),
            planted=models.score(model, test, served),
            train_mode=models.score(_with_batch_statistics(model), test, recipe.batch_size),
            repaired=models.score(report.repaired(), test, served),
            update_bn=models.score(updated, test, served),
        )

    def _twin_score(self, recipe: Recipe) -> float:
        if recipe not in self._twin_scores:
            test = self._splits(recipe)[2]
            self._twin_scores[recipe] = models.score(self.trained(recipe)[0], test, _TEST_BATCH)
        return self._twin_scores[recipe]

    def _splits(self, recipe: Recipe) -> tuple[Data, ...]:
        return models.splits(recipe.model, self.fashion_mnist)

    def _loader(self, recipe: Recipe) -> DataLoader:
        return models.train_loader(recipe, self._splits(recipe)[0])


def _samples(recipe: Recipe) -> int:
    return 1000 if recipe.model in PRETRAINED else 2048


def _alarms(report: normlab.Report) -> list[str]:
    return [finding.code for finding in report.findings if finding.severity != "info"]


def _with_batch_statistics(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for module in model.modules():
        module.training = isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
    return model


def _table(sick: list[Verdict]) -> Iterator[str]:
    groups = defaultdict(list)
    for verdict in sick:
        groups[verdict.case.fault].append(verdict)
    groups["**Of these, costing 2 to 10 points**"] = [each for each in sick if each.lost < MILD_LOSS]
    groups["**Of these, fine-tuned ResNets**"] = [
        each for each in sick if each.case.recipe.model in PRETRAINED
    ]
    groups["**All**"] = sick
    yield "| Fault | Cause named first | Curable | `repaired()` recovers | `update_bn` recovers |"
    yield "| --- | --- | --- | --- | --- |"
    for fault, group in groups.items():
        curable = [each for each in group if each.curable >= SICK_LOSS]
        ours, theirs = (
            f"{fmean(each.recovered(getattr(each, name)) for each in curable):.0%}" if curable else "–"
            for name in ("repaired", "update_bn")
        )
        yield f"| {fault} | {share(each.is_named for each in group)} | {len(curable)} | {ours} | {theirs} |"
