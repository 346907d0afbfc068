"""Which variant won, and whether that is more than luck: pure functions over runs' results."""

from normlab.summary.comparisons import Comparison, Contender
from normlab.summary.points import Estimate, SummaryItem
from normlab.summary.ranking import Ranking, RunOutcome, best_run, ranking_metric
from normlab.summary.roles import RoleRequest
from normlab.summary.spreadsheet import to_csv
from normlab.summary.sweep import Summary, summarize

__all__ = [
    "Comparison",
    "Contender",
    "Estimate",
    "Ranking",
    "RoleRequest",
    "RunOutcome",
    "Summary",
    "SummaryItem",
    "best_run",
    "ranking_metric",
    "summarize",
    "to_csv",
]
