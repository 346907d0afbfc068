"""A summary as CSV."""

import csv
import io

from pydantic import JsonValue

from normlab.comparison.contenders import Comparison, Contender
from normlab.comparison.sweep import Summary
from normlab.comparison.tuning.trials import best_first
from normlab.frames import csv_cell
from normlab.spec import label_value

_COUNTS = ("rank", "runs", "succeeded", "failed", "cancelled", "unfinished")
_EVIDENCE = ("samples_per_second", "activation_bytes", "health", "beats_baseline", "repeats")
_NONE = (None, None)

Cells = list[tuple[str, object]]


def to_csv(summary: Summary) -> str:
    """A row for each sweep point. No cell is one that a spreadsheet would run as a formula."""
    tried = (
        values for item in summary.items for values in (item.tuned, *(each.values for each in item.trials))
    )
    tuned = list(dict.fromkeys(path for values in tried for path in values))
    standings = _standings(summary)
    rows = [
        _cells(summary, index, tuned, standings.get(index, _standing()))
        for index in range(len(summary.items))
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([csv_cell(title) for title, _ in row] for row in rows[:1])
    writer.writerows([value for _, value in row] for row in rows)
    return text.getvalue()


def _cells(summary: Summary, index: int, tuned: list[str], standing: Cells) -> Cells:
    """Pairs, since a parameter may have the name of another column."""
    item, name = summary.items[index], summary.metric.name
    low, high = item.val_score.ci95 or _NONE
    trials = best_first(item.finished_trials, summary.metric)
    tuning: Cells = [
        ("trials_finished", len(trials)),
        ("trials_cancelled", sum(trial.status == "cancelled" for trial in item.trials)),
        (f"best_trial_val_{name}", trials[0].score if trials else None),
    ]
    return [
        *((path, _cell(value)) for path, value in item.parameters.items()),
        *((count, getattr(item, count)) for count in _COUNTS),
        (f"val_{name}_mean", item.val_score.mean),
        (f"val_{name}_std", item.val_score.std),
        (f"val_{name}_ci95_low", low),
        (f"val_{name}_ci95_high", high),
        (f"test_{name}_mean", item.test_score.mean),
        (f"test_{name}_std", item.test_score.std),
        *((path, _cell(item.tuned[path]) if item.tuned else None) for path in tuned),
        *standing,
        *((field, getattr(item, field)) for field in _EVIDENCE),
        *(tuning if tuned else []),
    ]


def _standings(summary: Summary) -> dict[int, Cells]:
    return {
        each.item: _standing(comparison, each)
        for comparison in summary.comparisons
        for each in comparison.contenders
    }


def _standing(comparison: Comparison | None = None, contender: Contender | None = None) -> Cells:
    """Empty cells for a point at which its variant is not judged."""
    low, high = (contender and contender.ci95) or _NONE
    rates = contender and contender.trains_at
    return [
        ("standing", contender and contender.standing),
        ("behind", contender and contender.behind),
        ("behind_ci95_low", low),
        ("behind_ci95_high", high),
        ("recommended", comparison and contender and comparison.recommended == contender.item),
        ("comparison_complete", comparison and comparison.complete),
        ("trains_from_lr", rates and rates.low),
        ("trains_to_lr", rates and rates.high),
    ]


def _cell(value: JsonValue) -> object:
    text = label_value(value)
    return text if isinstance(value, int | float) else csv_cell(text)
