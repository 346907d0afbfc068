"""A summary as CSV."""

import csv
import io

from pydantic import JsonValue

from normlab.frames import csv_cell
from normlab.spec import label_value
from normlab.summary.estimates import Estimate
from normlab.summary.sweep import Summary

_COUNTS = ("rank", "runs", "succeeded", "failed", "cancelled", "unfinished")
_FIGURES = ("mean", "std", "ci95_low", "ci95_high")


def to_csv(summary: Summary) -> str:
    """A row for each sweep point. No cell is one that a spreadsheet would run as a formula."""
    paths = list(summary.items[0].parameters) if summary.items else []
    text = io.StringIO()
    writer = csv.writer(text)
    name = summary.metric.name
    figures = [f"{split}_{name}_{figure}" for split in ("val", "test") for figure in _FIGURES]
    writer.writerow([*map(_cell, paths), *_COUNTS, *figures])
    for item in summary.items:
        point = [_cell(item.parameters[path]) for path in paths]
        counts = [getattr(item, count) for count in _COUNTS]
        writer.writerow([*point, *counts, *_figures(item.val_score), *_figures(item.test_score)])
    return text.getvalue()


def _figures(estimate: Estimate) -> list[float | None]:
    return [estimate.mean, estimate.std, *(estimate.ci95 or (None, None))]


def _cell(value: JsonValue) -> object:
    text = label_value(value)
    return text if isinstance(value, int | float) else csv_cell(text)
