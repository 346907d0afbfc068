"""After the last step, on the first rank alone: the test scores, the examination and the results."""

import copy
from dataclasses import replace

import torch
from torch import nn

from normlab.datasets.preview import show_sample
from normlab.diagnosis.advice.spec import offers_adapted_checkpoint
from normlab.diagnosis.measuring.edits import Statistics, load_statistics
from normlab.diagnosis.measuring.examination import Examination
from normlab.records import CheckpointRef, Results, Scores, SplitScores
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import Failed, Succeeded
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.examination import examine, examine_divergence
from normlab_workers.training.importance import importances
from normlab_workers.training.linear_baseline import linear_baseline
from normlab_workers.training.naive_models import forecast_examples, with_naive_models
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.setup import ScoredSplit, Setup
from normlab_workers.training.state import Snapshot

# Of a mistaken sample's row. A table may have thousands.
MOST_CELLS = 30


def conclude(
    setup: Setup, model: nn.Module, final: Snapshot, channel: Channel
) -> tuple[Succeeded, dict[CheckpointRef, Checkpoint]]:
    """`model` is left as it is, since a stop from here on still saves the run's state."""
    best, last = final.checkpoints["best"], final.checkpoints["last"]
    test_split = DeviceSplit(setup.dataset.test, setup.device, setup.resizing)

    def evaluate(scored: nn.Module) -> tuple[ScoredSplit, ScoredSplit]:
        val = setup.evaluate(scored, setup.val, Ranks(), channel.check_stop)
        tuned = setup.with_thresholds(val.task.thresholds)
        return val, tuned.evaluate(scored, test_split, Ranks(), channel.check_stop)

    val, test = evaluate(best_model := _copy_with(model, best))
    best = replace(
        best, scores=Scores(val=best.scores.val, test=test.scores, thresholds=test.task.thresholds)
    )
    checkpoints: dict[CheckpointRef, Checkpoint] = {"best": best, "last": last}
    as_last = setup.with_thresholds(last.scores.thresholds)
    examination = examine(as_last, _copy_with(model, last), last.step, channel.check_stop)
    for ref, statistics in _other_statistics(examination).items():
        with torch.no_grad():
            load_statistics(statistics, changed := _copy_with(model, last))
        own_val, own_test = evaluate(changed)
        scores = Scores(val=own_val.scores, test=own_test.scores, thresholds=own_test.task.thresholds)
        checkpoints[ref] = Checkpoint(last.step, copy_weights(changed), scores)

    results = Results(
        best_step=best.step,
        samples_per_second=setup.batches.samples_up_to(last.step) / final.state.position.training_seconds,
        activation_bytes=final.state.position.activation_bytes,
        scores=SplitScores(val=best.scores.val, test=best.scores.test),
        baseline=SplitScores(val=setup.val_baseline, test=setup.task.baseline(test.targets)),
        other_baselines=linear_baseline(setup, channel.check_stop),
        val_samples=len(val.targets),
        test_samples=len(test.targets),
        test_gain_error=test.task.gain_error(test.outputs, test.targets),
    )
    results = with_naive_models(results, setup, test_split, test)
    channel.log(_describe(setup, results))
    evaluation, confusion = test.task.inspect(test.outputs, test.targets)
    evaluation.forecasts = forecast_examples(setup, best_model, test_split)
    evaluation.importances = importances(
        setup.with_thresholds(test.task.thresholds), best_model, channel.check_stop
    )
    manifest = setup.dataset.manifest
    for mistake in evaluation.worst:
        sample = show_sample(manifest, setup.dataset.test, mistake.index)
        cells = zip(manifest.columns[:MOST_CELLS], sample.cells or (), strict=False)
        mistake.image, mistake.cells = sample.image, {column.name: cell for column, cell in cells}
    outcome = Succeeded(
        results=results,
        confusion_matrix=confusion,
        evaluation=evaluation,
        jackknife=val.task.jackknife(val.outputs, val.targets),
        measurements=examination.measurements,
    )
    return outcome, checkpoints


def explain_divergence(setup: Setup, model: nn.Module, divergence: Diverged) -> Failed:
    inputs = setup.batches.at(divergence.step, Ranks()).inputs
    measurements = examine_divergence(setup, model, inputs, divergence.step)
    layer = measurements.divergence and measurements.divergence.layer
    where = f", first in layer {layer}" if layer else ""
    return Failed(
        code="diverged",
        message=f"{divergence}{where}. The run's diagnosis says what to change.",
        measurements=measurements,
    )


def _copy_with(model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    model = copy.deepcopy(model)
    model.load_state_dict(checkpoint.weights)
    return model


def _other_statistics(examination: Examination) -> dict[CheckpointRef, Statistics]:
    """Those that are worth a checkpoint with the last weights."""
    measured, statistics = examination.measurements, examination.statistics
    if all(layer.frozen for layer in measured.layers):
        return {}
    if offers_adapted_checkpoint(measured):
        return {"recalibrated": statistics["precise"], "adapted": statistics["adapted"]}
    return {"recalibrated": statistics["precise"]}


def _describe(setup: Setup, results: Results) -> str:
    metric = setup.task.metric
    val, test, baseline = (
        metric.show(scores.get(metric.name))
        for scores in (results.scores.val, results.scores.test, results.baseline.test)
    )
    return (
        f"The best checkpoint, at step {results.best_step:,}, scores {val} {metric.label} on val and {test} "
        f"on test, where {results.baseline_name or 'the baseline'} scores {baseline}. "
        f"Trained at {results.samples_per_second:,.0f} samples a second."
    )
