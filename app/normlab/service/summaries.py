"""An experiment's summary, from its rows."""

from collections import defaultdict

from sqlalchemy.orm import Session

from normlab.comparison import RoleRequest, Summary, summarize
from normlab.comparison.tuning.trials import Trial
from normlab.errors import Fault
from normlab.service.store.tables import Experiment, Run
from normlab.service.tracked.ranking import shared_ranking
from normlab.text import counted


def summary_of(session: Session, experiment: Experiment, roles: RoleRequest | None = None) -> Summary:
    trials = defaultdict(list)
    for row in experiment.trials:
        trials[row.point].append(describe_trial(row))
    summary = summarize(experiment.runs, trials, shared_ranking(session, experiment.runs), roles)
    summary.warnings = [Fault(**each) for each in experiment.warnings if each["place"].startswith("tune")]
    if deleted := experiment.deleted_runs:
        listed = ", ".join(map(str, deleted[:10])) + ", …" * bool(deleted[10:])
        message = f"This leaves out {counted(len(deleted), 'run')} deleted from the experiment: {listed}."
        summary.warnings.append(Fault(place="runs", message=message))
    return summary


def describe_trial(row: Run) -> Trial:
    assert row.tuned is not None
    return Trial(run_id=row.id, values=row.tuned, status=row.status, steps=row.step, result=row.trial_result)
