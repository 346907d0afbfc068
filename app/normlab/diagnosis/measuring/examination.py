"""The examination of a trained model: it is scored as it is, and with each suspected fault undone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from normlab.diagnosis import signals
from normlab.diagnosis.costs import NOTABLE, Cost
from normlab.diagnosis.measurements import Divergence, LayerMeasurements, Measurements, Trial
from normlab.diagnosis.measuring import edits, order
from normlab.diagnosis.measuring.copies import WithoutDropout
from normlab.diagnosis.measuring.describing import describe
from normlab.diagnosis.measuring.edits import Edit, Statistics, in_turn
from normlab.diagnosis.measuring.norms import find_norms
from normlab.diagnosis.measuring.passes import Estimate, Passes, Progress, score_of, silently
from normlab.diagnosis.measuring.splits import Forward, Regime, Split
from normlab.diagnosis.measuring.survey import survey
from normlab.diagnosis.rules.batches import DISPERSION_ALARM, TINY_BATCH

_CULPRIT_COUNTS = (1, 2, 4, 8)
_MOST_OF_THE_LOSS = 0.8


@dataclass(frozen=True)
class Examination:
    measurements: Measurements
    edits: dict[Trial, Edit]
    """What each trial did to its copy of the model."""
    statistics: dict[Trial, Statistics]
    """The `precise` and `adapted` ones, for the layers that learn any."""


@torch.no_grad()
def examine(
    model: nn.Module,
    forward: Forward,
    train: Split,
    val: Split,
    regime: Regime,
    known: Measurements,
    progress: Progress = silently,
) -> Examination:
    """Adds to what is `known` of the model's training. A healthy model takes five passes."""
    assert val.scorer is not None
    sizes = {"metric": val.scorer.metric, "train_samples": len(train), "val_samples": len(val)}
    measured = known.model_copy(update=sizes, deep=True)
    if (broken := first_broken_weights(model)) is not None:
        measured.divergence = Divergence(layer=broken, weights_finite=False)
        return Examination(measured, {}, {})
    return _Examiner(
        Passes(model, forward, survey(model, forward, val), progress), train, val, regime, measured
    ).run()


def first_broken_weights(model: nn.Module) -> str | None:
    broken = (key for key, parameter in model.named_parameters() if not parameter.isfinite().all())
    return next((key.rpartition(".")[0] or key for key in broken), None)


class _Examiner:
    def __init__(
        self, passes: Passes, train: Split, val: Split, regime: Regime, measured: Measurements
    ) -> None:
        self._passes, self._survey = passes, passes.survey
        self._train, self._val, self._regime = train, val, regime
        self._measured = measured
        self._edits: dict[Trial, Edit] = {}
        self._statistics: dict[Trial, Statistics] = {}
        self._train_mode_rows: Tensor | None = None
        self._with_statistics = partial(edits.give_statistics, self._survey.stateless)

    def run(self) -> Examination:
        measured, found = self._measured, self._survey
        measured.randomness, measured.batch_dependence = found.randomness, found.batch_dependence
        stateful = (norm.name for norm in find_norms(self._passes.model) if norm.has_running_statistics)
        measured.unused_layers = [name for name in stateful if name not in found.calls]
        has_statistics = bool(found.stateful or found.stateless)

        if has_statistics:
            self._try_train_mode()
        if has_statistics or not self._is_unlabelled:
            # PyTorch's batch norm refuses a last batch of one, where it has no statistics to fall back on.
            self._try("running", "Eval mode", in_turn(), multiple_of=2 if found.stateless else 1)
        if found.is_dropout_to_blame and "running" in measured.scores:
            with WithoutDropout():
                self._try("without_dropout", "Without dropout", in_turn())
        if found.stateless:
            self._try("alone", "One sample at a time", self._each_sample(found.stateless))
        if has_statistics:
            precise = self._try_fresh_statistics()
            self._try_statistics_per_call()
            self._try_each_sample_alone()
            self._examine_order(precise)
            self._find_culprits()
        return Examination(measured, self._edits, self._statistics)

    @property
    def _is_unlabelled(self) -> bool:
        return self._val.scorer is not None and self._val.scorer.against_train_mode

    def _try(self, trial: Trial, description: str, edit: Edit, multiple_of: int = 1) -> Tensor:
        rows = self._passes.rows(description, self._val, edit, multiple_of)
        self._edits[trial] = edit
        self._record(trial, rows)
        return rows

    def _record(self, trial: Trial, rows: Tensor) -> None:
        if self._is_unlabelled:
            self._train_mode_rows = rows if self._train_mode_rows is None else self._train_mode_rows
            rows = torch.cat([rows, self._train_mode_rows], 1)
        self._measured.scores[trial] = score_of(rows, self._val)

    def _loading(self, statistics: Statistics) -> Edit:
        return in_turn(self._with_statistics, partial(edits.load_statistics, statistics))

    def _in_groups(self, sizes: dict[str, int | None]) -> Edit:
        rows = {name: size and size * self._survey.rows_per_sample[name] for name, size in sizes.items()}
        return in_turn(self._with_statistics, partial(edits.use_batch_statistics, rows))

    def _each_sample(self, names: Sequence[str]) -> Edit:
        return self._in_groups(dict.fromkeys(names, 1))

    def _training_groups(self) -> dict[str, int | None]:
        size, ranks = self._regime.batch_size, self._regime.ranks
        return {norm.name: norm.normalized_together(size, ranks) for norm in self._survey.learning}

    def _try_train_mode(self) -> None:
        """Many small batches go through in one call. It comes first: without labels, it is the reference."""
        sizes = self._training_groups()
        self._try(
            "batch", "Train mode", self._in_groups(sizes), math.lcm(*(size or 1 for size in sizes.values()))
        )

    def _try_fresh_statistics(self) -> Estimate:
        measured, found = self._measured, self._survey
        precise = self._passes.estimate("Statistics of the training data", self._train)
        self._statistics["precise"] = precise.pooled
        self._try("precise", "With those statistics", self._loading(precise.pooled))
        if precise.rows is not None and not self._is_unlabelled:
            measured.scores["train"] = score_of(precise.rows, self._train)

        adapted = self._try_adapting() if measured.scored_on == "validation" else Estimate()
        for norm in found.stateful:
            if (key := (norm.name, 0)) in precise.moments:
                frozen = norm.name in found.frozen
                layer = describe(norm, frozen, self._regime, precise.moments[key], adapted.moments.get(key))
                layer.dropouts, layer.calls = found.dropouts[norm.name], found.calls[norm.name]
                layer.batch_size = layer.batch_size and layer.batch_size * found.rows_per_sample[norm.name]
                measured.layers.append(layer)
        return precise

    def _try_adapting(self) -> Estimate:
        adapted = self._passes.estimate("Statistics of the validation data", self._val)
        assert adapted.rows is not None
        self._statistics["adapted"], self._edits["adapted"] = adapted.pooled, self._loading(adapted.pooled)
        self._record("adapted", adapted.rows)
        # That pass had statistics that were still settling, so a gain is checked with the final ones.
        if Cost(self._measured, "precise", "adapted").exceeds(NOTABLE):
            self._try("adapted", "With those statistics", self._edits["adapted"])
        return adapted

    def _try_statistics_per_call(self) -> None:
        shared = [layer for layer in self._measured.layers if layer.calls > 1 and not layer.frozen]
        if not shared:
            return
        estimate = self._passes.estimate("Statistics of each call", self._train, per_call=True)
        calls = {layer.layer: estimate.statistics[layer.layer] for layer in shared}
        for layer in shared:
            gaps = (
                signals.gap_to(layer, mean.tolist(), var.tolist()).total for mean, var in calls[layer.layer]
            )
            layer.call_gap = max(gaps)
        edit = in_turn(self._loading(estimate.pooled), partial(edits.use_statistics_per_call, calls))
        self._try("per_call", "With statistics for each call", edit)

    def _try_each_sample_alone(self) -> None:
        def is_tiny(layer: LayerMeasurements) -> bool:
            return layer.positions > 1 and (layer.batch_size or math.inf) <= TINY_BATCH

        tiny = [layer.layer for layer in self._measured.layers if is_tiny(layer)]
        if tiny and Cost(self._measured, "precise", "batch").gain > 0:
            self._try(
                "per_sample",
                "Each sample by itself",
                in_turn(self._edits["precise"], self._each_sample(tiny)),
            )

    def _examine_order(self, precise: Estimate) -> None:
        measured, regime, means = self._measured, self._regime, torch.cat(precise.first_means).cpu()
        if not measured.layers or regime.windows is None or len(means) % len(self._train):
            return
        lookup = order.SampleMeans(self._train.rows, means.unflatten(0, (len(self._train), -1)).mean(1))
        measured.order = order.measure(lookup, regime.windows, regime.window_classes)
        if (
            not regime.batches
            or max(measured.order.dispersion, measured.order.class_dispersion) <= DISPERSION_ALARM
        ):
            return

        if "train" in measured.scores:
            as_trained = replace(self._train, parts=regime.batches)
            rows = self._passes.rows(
                "The training batches", as_trained, self._in_groups(self._training_groups())
            )
            if len(rows) == len(self._train):
                rows = rows[as_trained.rows.argsort()][self._train.rows.argsort().argsort()]
                measured.scores["train_batch"] = score_of(rows, self._train)
        kinds = order.two_kinds(lookup, regime.batches)
        self._keep_the_best(
            "one_kind", [self._passes.estimate("One kind of batch", self._train.only(k)) for k in kinds]
        )

    def _keep_the_best(self, trial: Trial, estimates: Sequence[Estimate]) -> None:
        scores, tried = self._measured.scores, []
        for estimate in estimates:
            self._try(trial, "With those statistics", self._loading(estimate.pooled))
            tried.append((scores[trial], self._edits[trial]))
        if tried:
            scores[trial], self._edits[trial] = max(
                tried, key=lambda each: self._measured.metric.gain(0, each[0].value)
            )

    def _find_culprits(self) -> None:
        """Mends the layers that are furthest off, ever more of them, until most of the loss is back."""
        measured, whole = self._measured, Cost(self._measured, "running", "precise")
        learning = [layer for layer in measured.layers if not layer.frozen]
        if self._survey.stateless or not whole.exceeds(NOTABLE) or whole.gain == math.inf:
            return
        suspects = [layer.layer for layer in sorted(learning, key=signals.alarm_level, reverse=True)]
        for count in (count for count in _CULPRIT_COUNTS if count < len(suspects)):
            measured.culprits = suspects[:count]
            mended = {name: self._statistics["precise"][name] for name in measured.culprits}
            self._try("culprits", "Looking for the layers to blame", self._loading(mended))
            if Cost(measured, "running", "culprits").gain >= _MOST_OF_THE_LOSS * whole.gain:
                return
