"""Which variant won, and whether that is more than luck: pure functions over runs' results."""

from normlab.comparison.contenders import Comparison, Contender
from normlab.comparison.points import Estimate, SummaryItem
from normlab.comparison.ranking import Ranking, RunOutcome, best_run, ranking_metric
from normlab.comparison.roles import RoleRequest
from normlab.comparison.spreadsheet import to_csv
from normlab.comparison.sweep import Summary, summarize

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
