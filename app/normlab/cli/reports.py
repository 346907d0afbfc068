"""The service's answers, as people read them."""

import json
from collections.abc import Sequence

from normlab.cli.terminal import NOTHING, percent, print_listing, print_table, say, warn
from normlab.diagnosis import Diagnosis
from normlab.records import Evaluation, Importance, Results, SplitScores
from normlab.schema.answers import Run, Validation
from normlab.scores.metrics import ACCURACY, F1, Metric, metrics_in
from normlab.spec import label_point
from normlab.spec.base import show_shape
from normlab.text import show_bytes

MOST_COLUMNS_SHOWN = 10


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_score(score: float | None, metric: Metric | None) -> str:
    """In a list, where a bare percentage is an accuracy."""
    if score is None or metric is None:
        return NOTHING
    return metric.show(score) + ("" if metric == ACCURACY else f" {metric.label}")


def print_validation(validation: Validation) -> None:
    trials = f", after {counted(validation.trials, 'trial')}" if validation.trials else ""
    if "script" in validation.spec:
        say(f"Valid: {counted(validation.runs, 'run')} of a script{trials}.")
    else:
        _print_network(validation, trials)
    for warning in validation.warnings:
        warn(str(warning))


def _print_network(validation: Validation, trials: str) -> None:
    rows = [
        (
            layer.layer,
            "  " * layer.depth + layer.type,
            show_shape(tuple(layer.output_shape)),
            f"{layer.parameter_count:,}",
        )
        for layer in validation.layers
    ]
    print_table(("layer", "type", "output", "parameters"), rows)
    size = f"{counted(validation.parameter_count, 'parameter')} and {counted(validation.total_steps, 'step')}"
    if validation.runs == 1:
        size += f" at batch size {validation.spec['training']['batch_size']}"
    which = ", the first" if validation.runs > 1 else ""
    say(f"\nValid: {counted(validation.runs, 'run')}{which} with {size}{trials}.")
    say(f"A run needs up to about {show_bytes(validation.memory_bytes)} of memory.")


def print_runs(runs: Sequence[Run]) -> None:
    header = ("run", "experiment", "status", "step", "val", "test", "health", "seed", "parameters")
    if any(run.name or run.tags for run in runs):
        print_listing(
            (*header, "name", "tags"), ((*_run_row(run), run.name, ", ".join(run.tags)) for run in runs), runs
        )
    else:
        print_listing(header, map(_run_row, runs), runs)


def _run_row(run: Run) -> tuple[object, ...]:
    status = f"queued #{run.queue_place}" if run.queue_place else run.status
    return (
        run.id,
        f"{run.experiment_id} {run.experiment_name}",
        f"failed: {run.error.code}" if run.error else status + ", incomplete" * bool(run.missing),
        f"{run.step}/{run.total_steps}" if run.total_steps else run.step,
        show_score(run.score, run.metric),
        show_score(run.test_score, run.metric),
        run.health,
        run.seed,
        label_point(run.parameters | (run.tuned or {})),
    )


def describe_ending(run: Run) -> str:
    point = label_point(run.parameters | (run.tuned or {}) | {"seed": run.seed})
    if run.error:
        return f"Run {run.id} ({point}) failed, {run.error.code}: {run.error.message}"
    if run.status != "succeeded":
        return f"Run {run.id} ({point}) was {run.status}."
    if run.results is None or run.metric is None:
        if run.metric is None or run.score is None:
            return f"Run {run.id} ({point}) succeeded."
        return f"Run {run.id} ({point}) succeeded with {run.metric.label} {run.metric.show(run.score)}."
    metric = run.metric
    val, test = metric.show(run.score), metric.show(run.test_score)
    ending = f"Run {run.id} ({point}) succeeded with {val} validation and {test} test {metric.label}"
    baselines = [
        f"{name} {metric.show(scores.test[metric.name])}"
        for name, scores in _baselines(run.results).items()
        if metric.name in scores.test
    ]
    if baselines:
        ending += f" ({', '.join(baselines)})"
    is_sick = run.health in ("warning", "error")
    return f"{ending}." + (f" It needs a look: normlab diagnose {run.id}" if is_sick else "")


def _baselines(results: Results) -> dict[str, SplitScores]:
    return {results.baseline_name or "baseline": results.baseline, **results.other_baselines}


def print_scores(results: Results, deciding: Metric | None, evaluation: Evaluation) -> None:
    baselines = _baselines(results)
    columns = [
        getattr(each, split) for split in ("val", "test") for each in (results.scores, *baselines.values())
    ]
    rows = [
        (metric.name + " *" * (metric == deciding), *(metric.show(each.get(metric.name)) for each in columns))
        for metric in metrics_in(results.scores.val)
    ]
    print_table(("score", "val", *baselines, "test", *baselines), rows)
    guess = "commonest class" if evaluation.classes else "mean"
    constant = "" if results.baseline_name else f" The baseline always predicts the {guess}."
    say(f"\n* chose the checkpoint, of step {results.best_step:,}.{constant}")
    if evaluation.positive_class is not None:
        say(f"f1 and average_precision are those of the class {evaluation.positive_class}.")
    if evaluation.thresholds and (name := evaluation.positive_class) is not None:
        say(
            f"It is predicted above a probability of {evaluation.thresholds[name]:.3g}, chosen on val. "
            "The baseline's f1 is that of always predicting it."
        )
    elif evaluation.thresholds:
        say("Classes are predicted at thresholds chosen on val; model.json has them.")
    if evaluation.classes:
        say()
        by_class = [
            (each.name, each.samples, percent(each.precision), percent(each.recall), F1.show(each.f1))
            for each in evaluation.classes
        ]
        print_table(("class", "test samples", "precision", "recall", "f1"), by_class)
    if evaluation.importances and deciding:
        _print_importances(evaluation.importances, deciding)


def _print_importances(importances: Sequence[Importance], metric: Metric) -> None:
    rows = [
        (each.column, f"{metric.show_difference(each.loss, 1)} ± {metric.show_spread(each.error, 0)}")
        for each in importances[:MOST_COLUMNS_SHOWN]
    ]
    say()
    print_table(("column", f"{metric.on('test')} is worse by, if it is shuffled"), rows)
    if (more := len(importances) - len(rows)) > 0:
        say(f"… and {counted(more, 'column')} with less effect.")


def print_diagnosis(run_id: int, diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        say(f"{finding.severity}: {finding.code}" + (f" at layer {finding.layer}" if finding.layer else ""))
        say(f"  {finding.message}")
        if finding.fix:
            say(f"  Fix: {json.dumps(finding.fix)}")
        say()
    metric = diagnosis.scores.metric
    if rows := [(label, metric.show(value)) for _, label, value in diagnosis.scores.labelled()]:
        print_table((diagnosis.weights, metric.label), rows)
        say()
    if diagnosis.summary:
        say(diagnosis.summary)
    if diagnosis.health == "healthy":
        say(f"Run {run_id} is healthy.")
    elif any(finding.fix for finding in diagnosis.findings):
        say(f"To try the first fix: normlab rerun {run_id} --fix --wait")
