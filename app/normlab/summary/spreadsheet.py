"""A summary as CSV."""

import csv
import io

from pydantic import JsonValue

from normlab.frames import csv_cell
from normlab.spec import label_value
from normlab.summary.comparisons import Contender
from normlab.summary.estimates import Estimate
from normlab.summary.points import SummaryItem
from normlab.summary.sweep import Summary

_COUNTS = ("rank", "runs", "succeeded", "failed", "cancelled", "unfinished")
_FIGURES = ("mean", "std", "ci95_low", "ci95_high")
_EVIDENCE = (
    "val_interval_low",
    "val_interval_high",
    "standing",
    "behind",
    "behind_ci95_low",
    "behind_ci95_high",
    "samples_per_second",
    "activation_bytes",
    "health",
)
_NONE = (None, None)


def to_csv(summary: Summary) -> str:
    """A row for each sweep point. No cell is one that a spreadsheet would run as a formula."""
    paths = list(summary.items[0].parameters) if summary.items else []
    text = io.StringIO()
    writer = csv.writer(text)
    name = summary.metric.name
    figures = [f"{split}_{name}_{figure}" for split in ("val", "test") for figure in _FIGURES]
    tuned = list(dict.fromkeys(path for item in summary.items for path in item.tuned))
    writer.writerow([*map(_cell, paths), *_COUNTS, *figures, *map(_cell, tuned), *_EVIDENCE])
    contenders = {each.item: each for comparison in summary.comparisons for each in comparison.contenders}
    for index, item in enumerate(summary.items):
        point = [_cell(item.parameters[path]) for path in paths]
        counts = [getattr(item, count) for count in _COUNTS]
        scores = [*_figures(item.val_score), *_figures(item.test_score)]
        found = [_cell(item.tuned[path]) if item.tuned else None for path in tuned]
        writer.writerow([*point, *counts, *scores, *found, *_evidence(item, contenders.get(index))])
    return text.getvalue()


def _evidence(item: SummaryItem, contender: Contender | None) -> list[object]:
    standing = [contender.standing, contender.behind, *(contender.ci95 or _NONE)] if contender else [None] * 4
    return [
        *(item.val_interval or _NONE),
        *standing,
        item.samples_per_second,
        item.activation_bytes,
        item.health,
    ]


def _figures(estimate: Estimate) -> list[float | None]:
    return [estimate.mean, estimate.std, *(estimate.ci95 or _NONE)]


def _cell(value: JsonValue) -> object:
    text = label_value(value)
    return text if isinstance(value, int | float) else csv_cell(text)
