"""Scores a model with other statistics than its running ones."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, Cost
from normlab.diagnosis.measurements import LayerMeasurements, Trial
from normlab.diagnosis.measuring import edits, order
from normlab.diagnosis.measuring.describing import describe
from normlab.diagnosis.measuring.edits import in_turn
from normlab.diagnosis.measuring.norms import find_norms
from normlab.diagnosis.measuring.passes import Estimate, score_of
from normlab.diagnosis.measuring.trials import Trials
from normlab.diagnosis.rules.batches import DISPERSION_ALARM, TINY_BATCH

_CULPRIT_COUNTS = (1, 2, 4, 8)
_MOST_OF_THE_LOSS = 0.8


def try_other_statistics(trials: Trials) -> None:
    found = trials.survey
    stateful = (norm.name for norm in find_norms(trials.passes.model) if norm.has_running_statistics)
    trials.measured.unused_layers = [name for name in stateful if name not in found.calls]
    if found.stateless:
        trials.run("alone", "One sample at a time", trials.in_groups(dict.fromkeys(found.stateless, 1)))
    if found.has_statistics:
        precise = _try_fresh_statistics(trials)
        _try_statistics_per_call(trials)
        _try_each_sample_alone(trials)
        _examine_order(trials, precise)
        _find_culprits(trials)
        trials.measured.checked.append("the running statistics, and the batches that they came from")


def _try_fresh_statistics(trials: Trials) -> Estimate:
    measured, found = trials.measured, trials.survey
    precise = trials.passes.estimate("Statistics of the training data", trials.train)
    trials.statistics["precise"] = precise.pooled
    trials.run("precise", "With those statistics", trials.loading(precise.pooled))
    if precise.rows is not None and not trials.scorer.against_train_mode:
        measured.scores["train"] = score_of(precise.rows, trials.train)

    adapted = _try_adapting(trials) if measured.scored_on == "validation" else Estimate()
    for norm in found.stateful:
        if (key := (norm.name, 0)) in precise.moments:
            frozen = norm.name in found.frozen
            layer = describe(norm, frozen, trials.regime, precise.moments[key], adapted.moments.get(key))
            layer.dropouts, layer.calls = found.dropouts[norm.name], found.calls[norm.name]
            layer.batch_size = layer.batch_size and layer.batch_size * found.rows_per_sample[norm.name]
            measured.layers.append(layer)
    return precise


def _try_adapting(trials: Trials) -> Estimate:
    adapted = trials.passes.estimate("Statistics of the validation data", trials.val)
    assert adapted.rows is not None
    trials.statistics["adapted"], trials.edits["adapted"] = adapted.pooled, trials.loading(adapted.pooled)
    trials.record("adapted", adapted.rows)
    # That pass had statistics that were still settling, so a gain is checked with the final ones.
    if Cost(trials.measured, "precise", "adapted").exceeds(NOTABLE):
        trials.run("adapted", "With those statistics", trials.edits["adapted"])
    return adapted


def _try_statistics_per_call(trials: Trials) -> None:
    shared = [layer for layer in trials.measured.layers if layer.calls > 1 and not layer.frozen]
    if not shared:
        return
    estimate = trials.passes.estimate("Statistics of each call", trials.train, per_call=True)
    calls = {layer.layer: estimate.statistics[layer.layer] for layer in shared}
    for layer in shared:
        gaps = (signals.gap_to(layer, mean.tolist(), var.tolist()).total for mean, var in calls[layer.layer])
        layer.call_gap = max(gaps)
    edit = in_turn(trials.loading(estimate.pooled), partial(edits.use_statistics_per_call, calls))
    trials.run("per_call", "With statistics for each call", edit)


def _try_each_sample_alone(trials: Trials) -> None:
    def is_tiny(layer: LayerMeasurements) -> bool:
        is_few = layer.is_instance_norm or (layer.batch_size or math.inf) <= TINY_BATCH
        return layer.positions > 1 and is_few and not layer.frozen

    sizes = {layer.layer: 1 for layer in trials.measured.layers if is_tiny(layer)}
    if sizes and Cost(trials.measured, "precise", "batch").gain > 0:
        edit = in_turn(
            trials.edits["precise"], trials.in_groups(sizes), partial(edits.mark, "normalizes_each_sample")
        )
        trials.run("per_sample", "Each sample by itself", edit)


def _examine_order(trials: Trials, precise: Estimate) -> None:
    measured, regime, train = trials.measured, trials.regime, trials.train
    means = torch.cat(precise.first_means).cpu()
    if all(layer.is_instance_norm for layer in measured.layers) or regime.windows is None:
        return
    if len(means) % len(train):
        return
    lookup = order.SampleMeans(train.rows, means.unflatten(0, (len(train), -1)).mean(1))
    measured.order = order.measure(lookup, regime.windows, regime.window_classes)
    if (
        not regime.batches
        or max(measured.order.dispersion, measured.order.class_dispersion) <= DISPERSION_ALARM
    ):
        return

    if "train" in measured.scores:
        as_trained = replace(train, parts=regime.batches)
        rows = trials.passes.rows("The training batches", as_trained, trials.training_groups()[0])
        if len(rows) == len(train):
            measured.scores["train_batch"] = score_of(train.in_own_order(rows, as_trained), train)
    kinds = order.two_kinds(lookup, regime.batches)
    _keep_the_best(
        trials, "one_kind", [trials.passes.estimate("One kind of batch", train.only(k)) for k in kinds]
    )


def _keep_the_best(trials: Trials, trial: Trial, estimates: Sequence[Estimate]) -> None:
    tried = []
    for estimate in estimates:
        trials.run(trial, "With those statistics", trials.loading(estimate.pooled))
        tried.append((trials.measured.scores[trial].value, trials.rows[trial], trials.edits[trial]))
    if tried:
        _, rows, trials.edits[trial] = min(tried, key=lambda each: trials.measured.metric.sort_key(each[0]))
        trials.record(trial, rows)


def _find_culprits(trials: Trials) -> None:
    """Fixes the layers that are furthest off, ever more of them, until most of the loss is back."""
    measured, whole = trials.measured, Cost(trials.measured, "running", "precise")
    learning = [layer for layer in measured.layers if not layer.frozen]
    if trials.survey.stateless or not whole.exceeds(NOTABLE) or whole.gain == math.inf:
        return
    suspects = [layer.layer for layer in sorted(learning, key=signals.alarm_level, reverse=True)]
    for count in (count for count in _CULPRIT_COUNTS if count < len(suspects)):
        measured.culprits = suspects[:count]
        fresh = {name: trials.statistics["precise"][name] for name in measured.culprits}
        trials.run("culprits", "Looking for the layers to blame", trials.loading(fresh))
        if Cost(measured, "running", "culprits").gain >= _MOST_OF_THE_LOSS * whole.gain:
            return


PROBES = [try_other_statistics]
