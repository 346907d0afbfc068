"""Runs the probes on a network that was built from a spec, within a budget that follows from the run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import Divergence, Measurements
from normlab.diagnosis.measuring import examination
from normlab.diagnosis.measuring.copies import light_copy, watching_inputs
from normlab.diagnosis.measuring.describing import describe
from normlab.diagnosis.measuring.edits import use_batch_statistics
from normlab.diagnosis.measuring.examination import Examination
from normlab.diagnosis.measuring.moments import ChannelMoments
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import Regime, Scorer, Split, shuffled, window_size
from normlab.scores.metrics import (
    ACCURACY,
    AUC,
    BALANCED_ACCURACY,
    F1,
    MOST_RANKED_CLASSES,
    Metric,
    is_imbalanced,
)
from normlab.spec import NetworkPlan, Training, steps_per_epoch
from normlab.spec.layers import Dropout
from normlab.spec.norms import BaseNorm
from normlab.spec.tasks import Classification, Task
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.setup import Setup

_MOST_SAMPLES = 10_000
_FEWEST_SAMPLES = 128
# The examination's six passes cost about as much as training on three times the samples that each takes.
_SHARE_OF_TRAINING = 1 / 80
# A short run gets this much whatever its length, since it takes only a fraction of a second.
_FREE_SAMPLES = 2048
_FREE_MULTIPLY_ADDS = 2 * 10**9
_VALUES_IN_A_CHUNK = 2**20

Batch = tuple[Tensor, Tensor]


def planned_norms(model: nn.Module, plan: NetworkPlan) -> list[Norm]:
    """Under the spec's own types: a `layer_norm` of images is built as a group norm, for one."""
    return [
        Norm(
            planned.name,
            model.get_submodule(planned.name),
            planned.layer.type,
            # A pretrained network's own norms may have their channels last.
            planned.input_shape if isinstance(planned.layer, BaseNorm) else None,
        )
        for planned in plan.walk()
        if planned.is_norm
    ]


@torch.no_grad()
def examine(setup: Setup, model: nn.Module, steps: int, check_stop: Callable[[], None]) -> Examination:
    training, ranks, task = setup.spec.training, setup.spec.resources.world_size, setup.task
    limit = affordable_samples(steps * training.batch_size // ranks, setup.plan.multiply_adds)

    def split_of(samples: DeviceSplit, rows: Tensor) -> Split:
        def take(rows: Tensor) -> Batch:
            check_stop()
            return samples.take(rows)

        return Split(take, rows.split(_chunk_size(setup.plan)), _scorer(setup))

    every_row = setup.batches.split
    runs = windows(setup.batches.order_at(steps), training.batch_size, limit)
    train = split_of(every_row, runs.flatten()[shuffled(runs.numel())])
    val = split_of(setup.val, shuffled(len(setup.val))[:limit])
    regime = Regime(training.batch_size, ranks)
    if len(every_row) > training.batch_size:  # Where an epoch is one batch, its order means nothing.
        classes = every_row.targets[runs] if isinstance(task, Classification) else None
        regime = Regime(training.batch_size, ranks, runs, classes)
    known = Measurements(
        steps=steps,
        last_batch_size=_last_batch_size(training, len(every_row), steps),
        train_rows=len(every_row),
        val_rows=len(setup.val),
    )
    result = examination.examine(model, _forward, train, val, regime, known)
    if result.measurements.divergence is None:
        _measure_loss_ratio(result, model, task, train)
    _name_places(result.measurements, setup.plan)
    return result


@torch.no_grad()
def examine_divergence(setup: Setup, model: nn.Module, inputs: Tensor, step: int) -> Measurements:
    """Replays the batch that gave the first non-finite loss on a copy, and watches every layer."""
    measured = Measurements(steps=step, metric=setup.task.metric, divergence=Divergence(step=step))
    if not len(inputs):
        return measured
    regime, copied = (
        Regime(setup.spec.training.batch_size, setup.spec.resources.world_size),
        light_copy(model),
    )
    norms = [norm for norm in planned_norms(model, setup.plan) if norm.has_running_statistics]
    moments = {norm.name: ChannelMoments() for norm in norms}
    with watching_inputs([norm.within(copied) for norm in norms], lambda norm, x: moments[norm.name].add(x)):
        learning = (norm for norm in norms if not norm.is_always_frozen)
        use_batch_statistics(
            {n.name: n.normalized_together(regime.batch_size, regime.ranks) for n in learning}, copied
        )
        broken = _first_broken_layer(copied, setup.plan, inputs)
    parameters = () if broken is None else model.get_submodule(broken).parameters()
    measured.divergence = Divergence(step=step, layer=broken, weights_finite=all(map(_is_finite, parameters)))
    measured.layers = [describe(norm, norm.is_always_frozen, regime, moments[norm.name]) for norm in norms]
    _name_places(measured, setup.plan)
    return measured


def affordable_samples(samples_trained: int, multiply_adds: int) -> int:
    """It follows from the spec and not from a clock, so that a run's measurements are reproducible."""
    free = min(_FREE_SAMPLES, _FREE_MULTIPLY_ADDS // max(multiply_adds, 1))
    return min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, free, int(samples_trained * _SHARE_OF_TRAINING)))


def windows(order: Tensor, batch_size: int, limit: int) -> Tensor:
    """Runs of consecutive rows, spread evenly over the epoch: shape (windows, rows in each)."""
    count = min(len(order), limit)
    size = window_size(batch_size, count)
    every_window = order[: len(order) // size * size].view(-1, size)
    chosen = count // size
    return every_window[torch.arange(chosen) * len(every_window) // chosen]


def _forward(model: nn.Module, batch: Batch) -> Tensor:
    outputs: Tensor = model(batch[0])
    return outputs


def _scorer(setup: Setup) -> Scorer:
    task, counts = setup.task, setup.dataset.manifest.facts().class_counts
    if setup.val.has_windows:
        return _window_scorer(task, setup.val.targets.shape[1])
    is_classifier = isinstance(task, Classification)

    def hits(outputs: Tensor, batch: Batch) -> Tensor:
        return (task.predict(outputs) == batch[1])[:, None]

    def accuracy(rows: Tensor) -> float:
        return int(rows[:, -1].sum()) / len(rows)

    def rows(outputs: Tensor, batch: Batch) -> Tensor:
        return torch.cat([task.condense(outputs, batch[1]), batch[1][:, None], hits(outputs, batch)], 1)

    def scorer(
        metric: Metric, rows: Callable[[Tensor, Batch], Tensor], total: Callable[[Tensor], float]
    ) -> Scorer:
        def baseline(outputs: Tensor, batch: Batch) -> Tensor:
            return rows(task.baseline_output.to(outputs).expand_as(outputs), batch)

        return Scorer(metric, rows, total, accuracy if is_classifier else None, baseline=baseline)

    def total(metric: Metric, rows: Tensor) -> float:
        return task.score(rows[:, :-2], rows[:, -2].long() if is_classifier else rows[:, -2], metric)

    decides = task.metric in (ACCURACY, BALANCED_ACCURACY, F1)
    if decides and is_imbalanced(counts) and len(counts) <= MOST_RANKED_CLASSES:
        ranking = scorer(AUC, rows, partial(total, AUC))
        return replace(scorer(task.metric, rows, partial(total, task.metric)), ranking=ranking)
    if task.metric == ACCURACY:  # It needs no outputs kept, however many classes there are.
        return scorer(ACCURACY, hits, accuracy)
    return scorer(task.metric, rows, partial(total, task.metric))


def _window_scorer(task: Task, labels: int) -> Scorer:
    """These tasks score by the condensed outputs alone."""

    def rows(outputs: Tensor, batch: Batch) -> Tensor:
        return task.condense(outputs, batch[1])

    def baseline(outputs: Tensor, batch: Batch) -> Tensor:
        return rows(task.baseline_output.to(outputs).expand_as(outputs), batch)

    return Scorer(task.metric, rows, lambda rows: task.score(rows, rows), labels=labels, baseline=baseline)


def _measure_loss_ratio(result: Examination, model: nn.Module, task: Task, train: Split) -> None:
    constant = task.baseline_output.float()
    copied, (inputs, targets) = light_copy(model), train.take(train.parts[0])
    result.edits.get("precise", lambda _: None)(copied)
    outputs = copied(inputs)
    # With class weights, equal logits do better than the classes' shares.
    constants = (constant.to(outputs.device).expand_as(outputs), torch.zeros_like(outputs))
    least = min(float(task.training_loss(each, targets)) for each in constants)
    result.measurements.loss_ratio = float(task.training_loss(outputs, targets)) / least if least else None


def _name_places(measured: Measurements, plan: NetworkPlan) -> None:
    """The probes name modules, and a patch needs the places in the spec that hold their settings."""
    by_name, places, dropouts = {layer.layer: layer for layer in measured.layers}, {}, list[str]()
    for planned in plan.walk():
        if isinstance(planned.layer, Dropout) and planned.layer.p:
            dropouts.append(f"{planned.place}.p")
        elif planned.is_norm:
            places[planned.name] = planned.options_place
            if layer := by_name.get(planned.name):
                layer.place, layer.dropouts = planned.options_place, dropouts
            dropouts = []
    measured.layers = [by_name[name] for name in places if name in by_name]
    if dependence := measured.batch_dependence:
        dependence.places = [places[name] for name in dependence.places]


def _chunk_size(plan: NetworkPlan) -> int:
    """Large enough for sound statistics from the first chunk on, and small enough to stay in the cache."""
    return min(max(_VALUES_IN_A_CHUNK // plan.largest_activation, 32), 1024)


def _last_batch_size(training: Training, rows: int, steps: int) -> int | None:
    ended_an_epoch = steps % steps_per_epoch(training, rows) == 0
    return (rows % training.batch_size or None) if ended_an_epoch and not training.drop_last else None


def _first_broken_layer(copied: nn.Module, plan: NetworkPlan, inputs: Tensor) -> str | None:
    broken: list[str] = []

    def check(name: str, _module: nn.Module, _arguments: object, output: Tensor) -> None:
        if not broken and not _is_finite(output):
            broken.append(name)

    with ExitStack() as hooks:
        planned_names = {planned.name for planned in plan.walk()}
        for name, module in copied.named_modules():
            if name in planned_names:
                hooks.enter_context(module.register_forward_hook(partial(check, name)))
        copied(inputs)
    return broken[0] if broken else None


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())
