"""An experiment's summary, as people read it."""

from collections.abc import Iterator

from rich.filesize import decimal

from normlab.cli.terminal import print_table, say, warn
from normlab.client import Client
from normlab.comparison import Contender, Summary, SummaryItem
from normlab.comparison.contenders import unit_of
from normlab.comparison.roles import name_of, paths_with, spoken
from normlab.spec import label_value


def print_summary(summary: Summary) -> None:
    """One table with a row for each point, without the columns that are empty, and then the verdict."""
    rows = [_row(summary, item, contender) for item, contender in _in_order(summary)]
    filled = [index for index in range(len(rows[0])) if any(row[index][1] is not None for row in rows)]
    print_table(
        [rows[0][index][0] for index in filled], ([row[index][1] for index in filled] for row in rows)
    )
    say(f"\n{summary.verdict}")
    for warning in summary.warnings:
        warn(str(warning))


def print_downloads(client: Client, summary: Summary) -> None:
    metric = summary.metric
    for comparison in summary.comparisons:
        if (choice := comparison.choice) is None:
            continue
        item = summary.items[choice.item]
        assert item.best_run_id is not None
        checkpoint = next(each for each in client.checkpoints(item.best_run_id) if each.recommended)
        samples = f" on {item.test_samples:,} samples" if item.test_samples else ""
        score = f"{metric.show(checkpoint.scores.test.get(metric.name))} {metric.on('test')}{samples}"
        variant = choice.name + (f" at {comparison.label}" if comparison.label else "")
        say(f"\nThe best model with {variant} has {score}: normlab download {item.best_run_id}")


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


def _in_order(summary: Summary) -> Iterator[tuple[SummaryItem, Contender | None]]:
    """By comparison, the best first. A point at which its variant is not judged has no contender."""
    for comparison in summary.comparisons:
        contenders = {each.item: each for each in comparison.contenders}
        shared = {path: label_value(value) for path, value in comparison.condition.items()}
        points = [
            (item, contenders.get(index))
            for index, item in enumerate(summary.items)
            if shared.items() <= item.labels.items()
        ]
        yield from sorted(points, key=lambda point: (point[0].rank is None, point[0].rank))


def _row(summary: Summary, item: SummaryItem, contender: Contender | None) -> list[tuple[str, object]]:
    metric, interval = summary.metric, item.val_score.ci95
    separate, compared, best = (paths_with(summary.roles, role) for role in ("separate", "compare", "best"))
    tuned = next((each.tuned for each in summary.items if each.tuned), {})
    return [
        *((_short(path), item.labels[path]) for path in separate),
        ("variant", spoken(name_of({path: item.parameters[path] for path in compared})) or None),
        *((_short(path), item.labels[path]) for path in best),
        *((_short(path), label_value(item.tuned[path]) if item.tuned else None) for path in tuned),
        ("trains at", contender and contender.trains_at and str(contender.trains_at)),
        ("runs", f"{item.succeeded}/{item.runs}"),
        ("val", metric.show(item.val_score.mean) if item.rank else None),
        ("95% interval", interval and "–".join(map(metric.show, interval))),
        (f"{unit_of(metric)} behind", contender and contender.show_behind(metric)),
        ("standing", contender.standing if contender and contender.label else None),
        ("test", None if item.test_score.mean is None else metric.show(item.test_score.mean)),
        ("baseline", None if item.test_baseline is None else metric.show(item.test_baseline)),
        ("samples/s", item.samples_per_second and f"{item.samples_per_second:,.0f}"),
        ("memory", item.activation_bytes and decimal(item.activation_bytes)),
        ("health", f"{item.failed} failed" if item.failed else item.health),
    ]


def _short(path: str) -> str:
    return path.rpartition(".")[2]
