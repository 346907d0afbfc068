"""An experiment's summary, as people read it."""

from rich.filesize import decimal

from normlab.cli.terminal import NOTHING, print_table, say, warn
from normlab.client import Client
from normlab.metrics import Metric
from normlab.spec import label_point, label_value
from normlab.summary import Comparison, Contender, Estimate, Summary
from normlab.summary.verdicts import caveats


def print_summary(summary: Summary) -> None:
    """A tuned experiment's comparisons hold every point, so it needs no table of the points."""
    is_tuned = any(item.trials for item in summary.items)
    shown = [each for each in summary.comparisons if is_tuned or each.recommended is not None]
    if not is_tuned:
        _print_points(summary)
        say()
    for comparison in shown:
        _print_comparison(comparison, summary)
    for line in caveats(summary.comparisons, summary.items) if shown else [summary.verdict]:
        say(line)
    for warning in summary.warnings:
        warn(str(warning))


def print_recommendations(client: Client, summary: Summary) -> None:
    for comparison in summary.comparisons:
        if (choice := comparison.choice) is None:
            continue
        run_id = summary.items[choice.item].best_run_id
        assert run_id is not None
        ref = next((each.ref for each in client.checkpoints(run_id) if each.recommended), "best")
        condition = f" at {comparison.label}" if comparison.label else ""
        values = f", with {label_point(choice.chosen)}" if choice.chosen else ""
        say(f"Recommended{condition}: {choice.label}{values}.")
        say(f"Its best model: normlab download {run_id}" + ("" if ref == "best" else f" --ref {ref}"))


def print_trials(summary: Summary) -> None:
    tried = [(item, trial) for item in summary.items for trial in item.trials]
    if not tried:
        say("It has no trials.")
        return
    rows = [
        (
            trial.run_id,
            *item.labels.values(),
            *map(label_value, trial.values.values()),
            trial.result.outcome if trial.result else trial.status,
            trial.steps,
            summary.metric.show(trial.score),
        )
        for item, trial in tried
    ]
    print_table(("run", *tried[0][0].labels, *tried[0][1].values, "outcome", "steps", "val"), rows)


def _print_points(summary: Summary) -> None:
    metric = summary.metric
    figures = ("succeeded", "failed", "val ± std", "95% interval", "test ± std", "test baseline", "rank")
    rows = [
        (
            *item.labels.values(),
            f"{item.succeeded}/{item.runs}",
            item.failed,
            _spread(item.val_score, metric),
            _interval(item.val_interval, metric),
            _spread(item.test_score, metric),
            metric.show(item.test_baseline),
            item.rank,
        )
        for item in summary.items
    ]
    print_table((*summary.items[0].labels, *figures), rows)


def _print_comparison(comparison: Comparison, summary: Summary) -> None:
    metric, paths = summary.metric, comparison.chosen_paths

    def row(contender: Contender) -> tuple[object, ...]:
        item = summary.items[contender.item]
        return (
            contender.label or None,
            *(label_value(contender.chosen[path]) if path in contender.chosen else None for path in paths),
            metric.show(item.val_score.mean),
            _interval(item.val_interval, metric),
            contender.show_behind(metric),
            contender.standing,
            metric.show(item.test_score.mean),
            item.samples_per_second and f"{item.samples_per_second:,.0f}",
            item.activation_bytes and decimal(item.activation_bytes),
            f"{item.failed} failed" if item.failed else item.health,
        )

    chosen = (path.rpartition(".")[2] for path in paths)
    evidence = ("val", "95% interval", "behind", "standing", "test", "samples/s", "memory", "health")
    print_table((comparison.label or "variant", *chosen, *evidence), map(row, comparison.contenders))
    say(f"\n{comparison.verdict}\n")


def _spread(estimate: Estimate, metric: Metric) -> str:
    return metric.show(estimate.mean) + (
        "" if estimate.std is None else f" ± {metric.show_spread(estimate.std)}"
    )


def _interval(interval: tuple[float, float] | None, metric: Metric) -> str:
    return "–".join(map(metric.show, interval)) if interval else NOTHING
