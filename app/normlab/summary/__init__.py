"""Which variant won, and whether that is more than luck: pure functions over runs' results."""

from normlab.summary.comparisons import Comparison, Contender
from normlab.summary.estimates import Estimate
from normlab.summary.points import RunOutcome, SummaryItem
from normlab.summary.spreadsheet import to_csv
from normlab.summary.sweep import Lead, Summary, best_run, ranking_metric, summarize

__all__ = [
    "Comparison",
    "Contender",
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
