"""The service's answers, as people read them."""

import json
from collections.abc import Sequence

from normlab.answers import Run, Validation
from normlab.cli.terminal import NOTHING, percent, print_table, say, warn
from normlab.diagnosis import Diagnosis
from normlab.spec import label_point
from normlab.spec.base import show_shape
from normlab.summary import Estimate, Summary
from normlab.summary.estimates import possible_interval


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_validation(validation: Validation) -> None:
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
    which = ", the first" if validation.runs > 1 else ""
    say(f"\nValid: {counted(validation.runs, 'run')}{which} with {size}.")
    for warning in validation.warnings:
        warn(str(warning))


def print_runs(runs: Sequence[Run]) -> None:
    header = ("run", "experiment", "status", "step", "val", "test", "health", "seed", "parameters")
    if any(run.name or run.tags for run in runs):
        print_table(
            (*header, "name", "tags"), ((*_run_row(run), run.name, ", ".join(run.tags)) for run in runs)
        )
    else:
        print_table(header, map(_run_row, runs))


def _run_row(run: Run) -> tuple[object, ...]:
    return (
        run.id,
        f"{run.experiment_id} {run.experiment_name}",
        f"failed: {run.error.code}" if run.error else run.status,
        f"{run.step}/{run.total_steps}" if run.total_steps else run.step,
        run.metric.show(run.score)
        if run.metric and run.score is not None
        else percent(run.results.val_accuracy if run.results else None),
        percent(run.results.test_accuracy if run.results else None),
        run.health,
        run.seed,
        label_point(run.parameters),
    )


def describe_ending(run: Run) -> str:
    point = label_point(run.parameters | {"seed": run.seed})
    if run.error:
        return f"Run {run.id} ({point}) failed, {run.error.code}: {run.error.message}"
    if run.results is None:
        return f"Run {run.id} ({point}) was {run.status}."
    val, test = percent(run.results.val_accuracy), percent(run.results.test_accuracy)
    advice = (
        f" Its statistics need a look: normlab diagnose {run.id}"
        if run.health in ("warning", "error")
        else ""
    )
    return f"Run {run.id} ({point}) succeeded with {val} validation and {test} test accuracy.{advice}"


def print_summary(summary: Summary) -> None:
    header = (
        *summary.items[0].labels,
        "succeeded",
        "failed",
        "val ± std",
        "95% interval",
        "test ± std",
        "rank",
    )
    rows = [
        (
            *item.labels.values(),
            f"{item.succeeded}/{item.runs}",
            item.failed,
            _spread(item.val_accuracy),
            "–".join(map(percent, possible_interval(item.val_accuracy) or (None,))),
            _spread(item.test_accuracy),
            item.rank,
        )
        for item in summary.items
    ]
    print_table(header, rows)
    say(f"\n{summary.verdict}")


def _spread(estimate: Estimate) -> str:
    return percent(estimate.mean) + ("" if estimate.std is None else f" ± {estimate.std * 100:.2f}")


def print_diagnosis(run_id: int, diagnosis: Diagnosis) -> None:
    accuracy = diagnosis.accuracy
    rows = [
        ("running (eval mode)", percent(accuracy.running)),
        ("precise (estimated afresh)", percent(accuracy.precise)),
        ("batch (train mode)", percent(accuracy.batch)),
    ]
    if measured := [row for row in rows if row[1] != NOTHING]:
        print_table(("statistics", "validation accuracy"), measured)
        say()
    for finding in diagnosis.findings:
        say(f"{finding.severity}: {finding.code}" + (f" at layer {finding.layer}" if finding.layer else ""))
        say(f"  {finding.message}")
        if finding.fix:
            say(f"  Fix: {json.dumps(finding.fix)}")
        say()
    if diagnosis.health == "healthy":
        say(f"Run {run_id} is healthy.")
    elif any(finding.fix for finding in diagnosis.findings):
        say(f"To try the first fix: normlab rerun {run_id} --fix --wait")
