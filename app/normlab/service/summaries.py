"""An experiment's summary, from its rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from sqlalchemy.orm import Session

from normlab.comparison import RoleRequest, Summary, summarize
from normlab.comparison.points import by_point, paths_of
from normlab.comparison.tuning.trials import Trial
from normlab.errors import Fault
from normlab.records import Series
from normlab.service.store import metrics
from normlab.service.store.tables import Experiment, Run
from normlab.service.tracked.ranking import shared_ranking
from normlab.text import counted


def summary_of(session: Session, experiment: Experiment, roles: RoleRequest | None = None) -> Summary:
    trials = defaultdict(list)
    for row in experiment.trials:
        trials[row.point].append(describe_trial(row))
    ignores_seeds = experiment.kind == "script" and _seeds_changed_nothing(session, experiment.runs)
    runs = [cast(Run, _FirstSeed(run)) for run in experiment.runs] if ignores_seeds else experiment.runs
    summary = summarize(runs, trials, shared_ranking(session, experiment.runs), roles)
    summary.warnings = [Fault(**each) for each in experiment.warnings if each["place"].startswith("tune")]
    if ignores_seeds:
        message = "Every seed gave the same curve, so they count as one. Seed the script from {seed}."
        summary.warnings.append(Fault(place="seeds", message=message))
    if deleted := experiment.deleted_runs:
        listed = ", ".join(map(str, deleted[:10])) + ", …" * bool(deleted[10:])
        message = f"This leaves out {counted(len(deleted), 'run')} deleted from the experiment: {listed}."
        summary.warnings.append(Fault(place="runs", message=message))
    return summary


def _seeds_changed_nothing(session: Session, runs: Sequence[Run]) -> bool:
    """A script with a fixed seed shows no spread, and any gap between two variants would look certain."""
    scored = [run for run in runs if run.status == "succeeded" and run.score is not None]
    points = [point for point in by_point(scored, paths_of(scored)) if len(point) > 1]
    if not points or any(len({run.score for run in point}) > 1 for point in points):
        return False
    curves = ([metrics.read(session, run.id, max_points=20) for run in point] for point in points)
    # Timings differ between runs, and a perfect score does not. A loss tells.
    return all(len({_losses(series) for series in point}) == 1 for point in curves)


def _losses(series: Mapping[str, Series]) -> str:
    return repr([points.values for name, points in series.items() if "loss" in name.lower()])


class _FirstSeed:
    """A run as a repeat of the seed 0."""

    seed = 0

    def __init__(self, run: Run) -> None:
        self._run = run

    def __getattr__(self, name: str) -> object:
        return getattr(self._run, name)


def describe_trial(row: Run) -> Trial:
    assert row.tuned is not None
    return Trial(run_id=row.id, values=row.tuned, status=row.status, steps=row.step, result=row.trial_result)
