"""Scores eval mode beside train mode. Where they differ, it switches modules until it has found the cause."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from normlab.diagnosis.costs import NOTABLE, Cost
from normlab.diagnosis.measurements import ModeGap, Trial
from normlab.diagnosis.measuring import edits
from normlab.diagnosis.measuring.copies import WithoutDropout, copy_of, light_copy, overrides_train
from normlab.diagnosis.measuring.edits import Edit, in_turn
from normlab.diagnosis.measuring.norms import find_norms
from normlab.diagnosis.measuring.passes import Passes
from normlab.diagnosis.measuring.splits import Split
from normlab.diagnosis.measuring.survey import differ
from normlab.diagnosis.measuring.trials import Trials
from normlab.diagnosis.rules.modes import MODES

Item = TypeVar("Item")

_MOST_OF_THE_GAP = 0.85
_MOST_SEARCH_PASSES = 40
_UPDATES_TO_REFRESH, _MOST_REFRESH_PASSES = 200, 4
# Decisions that beat a constant by less than this say too little about a model.
_CLEAR_LEAD = 0.1


def compare_modes(trials: Trials) -> None:
    found, measured = trials.survey, trials.measured
    measured.randomness, measured.batch_dependence = found.randomness, found.batch_dependence
    measured.checked.append("that a sample always gets the same output")
    if len(trials.val.for_probing.few()) > 1:
        measured.checked[-1] += ", in any batch"
    if trials.scorer.against_train_mode:
        trials.reference = _reference(trials)
    _score_eval_mode(trials)
    if found.has_statistics:
        trials.run("batch", "Each batch's own statistics", *trials.training_groups())
    if found.is_dropout_to_blame:
        with WithoutDropout():
            trials.run("without_dropout", "Without dropout", in_turn())
    with trials.checking(MODES):
        train_mode = _TrainMode.of(trials)
        train_mode.score("train_mode", train_mode.modules)
        _rank_if_decisions_say_little(trials)
        _find_gap(trials, train_mode)
    _rank_if_decisions_say_little(trials)
    if trials.scorer.against_train_mode and measured.mode_gap is None:
        _take_a_steady_reference(trials)


def _score_eval_mode(trials: Trials) -> None:
    """On a copy without hooks, which would switch the fast paths of PyTorch's transformers off."""
    val, scorer = trials.val, trials.scorer
    if trials.survey.batch_dependence and val.as_loaded:
        loaded = replace(val, parts=val.as_loaded)
        trials.record("running", val.in_own_order(trials.passes.rows("Eval mode", loaded), loaded))
        trial: Trial = "shuffled"
        size = max(trials.regime.batch_size // trials.regime.ranks, len(val.as_loaded[0]))
        val = val.in_batches_of(size)
    else:
        # PyTorch's batch norm refuses a last batch of one, where it has no statistics to fall back on.
        trial, size = "running", 2 if trials.survey.stateless else 1
    if scorer.baseline is None:
        trials.record(trial, trials.passes.rows("Eval mode", val, multiple_of=size))
        return

    def beside_baseline(output: Any, batch: Any) -> Tensor:
        assert scorer.baseline is not None
        return torch.stack([scorer.rows(output, batch), scorer.baseline(output, batch)], 1)

    both = replace(val, scorer=replace(scorer, rows=beside_baseline))
    own, baseline = trials.passes.rows("Eval mode", both, multiple_of=size).unbind(1)
    trials.record(trial, own)
    trials.record(scorer.baseline_trial, baseline)
    trials.measured.checked.append("that it does better than a constant")


def _rank_if_decisions_say_little(trials: Trials) -> None:
    """With a rare class, a model may have learnt well and still never put that class first."""
    if trials.scorer.ranking and not any(
        Cost(trials.measured, "baseline", trial).exceeds(_CLEAR_LEAD) for trial in trials.rows
    ):
        trials.rank_by(trials.scorer.ranking)


def _reference(trials: Trials) -> Tensor | None:
    """Train mode's outputs, with as little noise as can be had."""
    with suppress(Exception):  # The comparison of the modes fails likewise, and reports it.
        train_mode = _TrainMode.of(trials)
        return train_mode.rows(train_mode.without_dropout, draw=1)
    return None


def _take_a_steady_reference(trials: Trials) -> None:
    """All that train mode added was noise, which would blur the trials to come."""
    trials.reference = trials.rows.get("batch", trials.rows["running"])
    if "batch" not in trials.rows:
        trials.measured.metric = trials.measured.metric.model_copy(
            update={"label": "agreement with eval mode"}
        )
    trials.rows.pop("train_mode", None)
    trials.measured.scores.pop("train_mode", None)
    for trial, rows in trials.rows.items():
        trials.record(trial, rows)


@dataclass(frozen=True)
class _TrainMode:
    """Runs chosen modules in train mode. Norms with running statistics have trials of their own."""

    trials: Trials
    passes: Passes
    """Over a copy with weights of its own, since in train mode a module may write to them."""
    val: Split
    groups: Edit
    multiple_of: int
    modules: list[str]

    @classmethod
    def of(cls, trials: Trials) -> "_TrainMode":
        # The service's networks never write to their weights, and a run's memory has no room for a copy.
        model, val = (light_copy if trials.measured.was_watched else copy_of)(trials.passes.model), trials.val
        (training := light_copy(model)).train()
        norms = {norm.module for norm in find_norms(training) if norm.can_keep_statistics}
        modules = {
            name: each for name, each in training.named_modules() if each.training and each not in norms
        }
        groups, multiple_of = trials.training_groups()
        if trials.survey.batch_dependence or any(map(_state_of, modules.values())):
            multiple_of = math.lcm(multiple_of, trials.regime.batch_size // trials.regime.ranks)
            val = val.in_batches_of(multiple_of)
        return cls(trials, replace(trials.passes, model=model), val, groups, multiple_of, list(modules))

    @property
    def without_dropout(self) -> list[str]:
        return [name for name in self.modules if not isinstance(self.at(name), _DropoutNd)]

    @property
    def steady(self) -> list[str]:
        """Also without the other modules whose usual noise may hide a gap."""

        def is_noisy(module: nn.Module) -> bool:
            name = type(module).__name__.lower()
            return "drop" in name or "stochastic" in name or isinstance(module, nn.MultiheadAttention)

        return [name for name in self.without_dropout if not is_noisy(self.at(name))]

    def at(self, name: str) -> nn.Module:
        return self.passes.model.get_submodule(name)

    def rows(self, modules: Collection[str], draw: int = 0) -> Tensor:
        edit = in_turn(partial(_switch, modules), self.groups)
        return replace(self.passes, draw=draw).rows("Train mode", self.val, edit, self.multiple_of)

    def score(self, trial: Trial, modules: Collection[str], draw: int = 0) -> None:
        self.trials.record(trial, self.rows(modules, draw))


def _find_gap(trials: Trials, train_mode: _TrainMode) -> None:
    measured = trials.measured
    # The modes of the norms with running statistics, and the size of the batch, are the same on both sides.
    base: Trial = (
        "batch" if "batch" in measured.scores else "shuffled" if "shuffled" in measured.scores else "running"
    )

    def shows(trial: Trial) -> bool:
        # Noise may well improve on a model that is worse than a constant.
        others = measured.scores.keys() & {base, "running", trials.scorer.baseline_trial}
        return all(Cost(measured, each, trial).exceeds(NOTABLE) for each in others)

    modules, whole = train_mode.modules, Cost(measured, base, "train_mode").gain
    steady = train_mode.without_dropout if trials.scorer.against_train_mode else train_mode.steady
    if len(steady) < len(modules):
        train_mode.score("switched", steady)
        if shows("switched") and (gain := Cost(measured, base, "switched").gain) >= whole:
            modules, whole = steady, gain
    if shows("train_mode") or modules is not train_mode.modules:
        passes_left = iter(range(_MOST_SEARCH_PASSES))

        def closes_gap(names: Sequence[str]) -> bool:
            if next(passes_left, None) is None:
                return False
            try:
                train_mode.score("switched", names)
            except Exception:  # These modules cannot be in another mode than their neighbours.
                return False
            return Cost(measured, base, "switched").gain >= _MOST_OF_THE_GAP * whole

        for culprits in (_fewest_modules(train_mode, modules, closes_gap), modules):
            train_mode.score("switched", culprits, draw=2)  # Other random numbers, in case it was luck.
            if shows("switched"):
                measured.mode_gap = _describe_gap(trials, train_mode, culprits)
                return
    measured.scores.pop("switched", None)
    trials.rows.pop("switched", None)


def _fewest_modules(
    train_mode: _TrainMode, modules: Sequence[str], closes_gap: Callable[[Sequence[str]], bool]
) -> list[str]:
    """First by class, since a fault in a class is in every block that has it."""
    by_class = defaultdict(list)
    for name in modules:
        by_class[type(train_mode.at(name))].append(name)
    classes = _needed([], list(by_class.values()), lambda groups: closes_gap([n for g in groups for n in g]))
    names = [name for group in classes for name in group]
    while len(names) > 1 and (half := next(filter(closes_gap, _halves(names)), None)):
        names = half
    return sorted(names, key=modules.index)


def _needed(kept: list[Item], candidates: list[Item], suffice: Callable[[list[Item]], bool]) -> list[Item]:
    """The fewest of the candidates that suffice together with `kept`, given that all of them do."""
    if len(candidates) <= 1:
        return candidates
    first, second = _halves(candidates)
    for half in (first, second):
        if suffice(kept + half):
            return _needed(kept, half, suffice)
    first = _needed(kept + second, first, suffice)
    return first + _needed(kept + first, second, suffice)


def _halves(items: list[Item]) -> tuple[list[Item], list[Item]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _describe_gap(trials: Trials, train_mode: _TrainMode, culprits: list[str]) -> ModeGap:
    """And tries the two cures: buffers that are up to date, or else modules that stay in train mode."""
    model, few = light_copy(train_mode.passes.model), trials.val.for_probing
    _switch(culprits, model)
    outputs = [trials.passes.forward(model, few.take(few.few()[0])) for _ in range(2)]
    first = train_mode.at(culprits[0])
    gap = ModeGap(
        modules=culprits,
        module_class=type(first).__name__,
        has_fast_path=isinstance(
            first, nn.TransformerEncoderLayer | nn.TransformerEncoder | nn.MultiheadAttention
        ),
    )
    if fresh := _refreshed_state(trials, train_mode, culprits):
        gap.buffers = [".".join(filter(None, key)) for key in fresh]
        trials.run("refreshed", "With fresh buffers", partial(_load_state, fresh))
    else:
        gap.is_random = differ(*outputs)
        edit = in_turn(partial(_keep_in_train_mode, culprits), partial(edits.mark, "stays_in_train_mode"))
        trials.run("kept_training", "With those in train mode", edit, passes=train_mode.passes)
    return gap


def _refreshed_state(
    trials: Trials, train_mode: _TrainMode, names: list[str]
) -> dict[tuple[str, str], Tensor]:
    """The buffers that these modules change in train mode, after they have seen the training data."""
    if not any(_state_of(train_mode.at(name)) for name in names):
        return {}
    model, size = light_copy(train_mode.passes.model), trials.regime.batch_size // trials.regime.ranks
    batches = replace(trials.train.in_batches_of(size), scorer=None)
    _switch(names, model)
    for _ in range(min(math.ceil(_UPDATES_TO_REFRESH / len(batches.parts)), _MOST_REFRESH_PASSES)):
        for _ in train_mode.passes.run("Refreshing the buffers", model, batches, size):
            pass
    before = {name: _state_of(train_mode.at(name)) for name in names}
    return {
        (name, key): tensor
        for name in names
        for key, tensor in _state_of(model.get_submodule(name)).items()
        if key in before[name] and not torch.equal(tensor, before[name][key])
    }


def _state_of(module: nn.Module) -> dict[str, Tensor]:
    """Its buffers, and the tensors that it keeps as plain attributes."""
    return {key: each for key, each in (module._buffers | vars(module)).items() if isinstance(each, Tensor)}


def _load_state(state: dict[tuple[str, str], Tensor], model: nn.Module) -> None:
    for (name, key), tensor in state.items():
        module = model.get_submodule(name)
        setattr(module, key, tensor.to(getattr(module, key), copy=True))


def _switch(names: Collection[str], model: nn.Module) -> None:
    for name in names:
        _enter_train_mode(model.get_submodule(name))


def _enter_train_mode(module: nn.Module, _arguments: object = None) -> None:
    """This module alone, and not those inside it."""
    if not module.training and overrides_train(module):
        modes = [(each, each.training) for each in module.modules()]
        module.train()
        for each, mode in modes:
            each.training = mode
    module.training = True


def _keep_in_train_mode(names: Collection[str], model: nn.Module) -> None:
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(_enter_train_mode)


PROBES = [compare_modes]
