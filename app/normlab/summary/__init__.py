"""Which point of a sweep won, and whether the seeds can tell: pure functions over runs' results."""

from normlab.summary.estimates import Estimate
from normlab.summary.spreadsheet import to_csv
from normlab.summary.sweep import Lead, RunOutcome, Summary, SummaryItem, best_run, ranking_metric, summarize

__all__ = [
    "Estimate",
    "Lead",
    "RunOutcome",
    "Summary",
    "SummaryItem",
    "best_run",
    "ranking_metric",
    "summarize",
    "to_csv",
]
