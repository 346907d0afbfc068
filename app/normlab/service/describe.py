"""Rows as the API and the pages show them."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, joinedload

from normlab.answers import WAITING_FOR_TRIALS, Experiment, Run, StartingPoint
from normlab.diagnosis import Accuracies, Diagnosis, diagnose
from normlab.errors import Fault
from normlab.service.store import tables
from normlab.service.store.experiments import overview_of
from normlab.service.store.workers import list_workers
from normlab.spec import Spec
from normlab.summary import Summary, summarize
from normlab.tuning.trials import Trial

NO_WORKER = "Waiting for a worker: none is running, or the first is still warming up."


def describe_experiment(session: Session, row: tables.Experiment) -> Experiment:
    runs = describe_runs(session, row.runs)
    return Experiment(**dict(overview_of(row)), spec=row.spec, warnings=row.warnings, runs=runs)


def describe_run(session: Session, row: tables.Run) -> Run:
    return describe_runs(session, [row])[0]


def describe_runs(session: Session, rows: Sequence[tables.Run]) -> list[Run]:
    any_queued = any(row.status == "queued" for row in rows)
    gpu_counts = [worker.gpus for worker in list_workers(session)] if any_queued else []
    runs = [Run.model_validate(row) for row in rows]
    for run, row in zip(runs, rows, strict=True):
        run.waiting_for = _waiting_for(row, gpu_counts)
    _add_sources(session, {run.id: run for run in runs})
    return runs


def _add_sources(session: Session, runs: dict[int, Run]) -> None:
    """What these runs started from, and which runs started from them."""
    table = tables.RunSource
    query = (
        select(table)
        .where(or_(table.run_id.in_(runs), table.start_run_id.in_(runs)))
        .options(joinedload(table.starting_point))
    )
    for source in session.scalars(query.order_by(table.run_id)):
        if run := runs.get(source.run_id):
            run.model, run.model_hash = source.model, source.model_hash
            run.started_from = (
                StartingPoint.model_validate(source.starting_point) if source.starting_point else None
            )
        if source.start_run_id in runs:
            runs[source.start_run_id].continued_by.append(source.run_id)


def describe_trial(row: tables.Run) -> Trial:
    assert row.tuned is not None
    return Trial(run_id=row.id, values=row.tuned, status=row.status, steps=row.step, result=row.trial_result)


def summary_of(experiment: tables.Experiment) -> Summary:
    trials = defaultdict(list)
    for row in experiment.trials:
        trials[row.point].append(describe_trial(row))
    summary = summarize(experiment.runs, trials)
    summary.warnings = [Fault(**each) for each in experiment.warnings if each["place"].startswith("tune")]
    return summary


def diagnosis_of(run: tables.Run) -> Diagnosis | None:
    """A trained run's follows from its measurements. A tracked run's is what it reported."""
    if run.tracking is not None:
        return _reported_diagnosis(run.tracking)
    return diagnose(Spec.model_validate(run.spec), run.measurements) if run.measurements else None


def _reported_diagnosis(tracking: tables.Tracking) -> Diagnosis | None:
    if not tracking.findings:
        return tracking.diagnosis
    return (tracking.diagnosis or Diagnosis(accuracy=Accuracies(), findings=[])).after(tracking.findings)


def _waiting_for(run: tables.Run, gpu_counts: Sequence[int]) -> str | None:
    if run.status != "queued":
        return None
    if run.wanted_device == "cuda" and run.ranks > (most := max(gpu_counts, default=0)):
        wanted = "a GPU" if run.ranks == 1 else f"{run.ranks} GPUs"
        available = f"the most that one has is {most}" if most else "none that is running has one"
        return f"Waiting for a worker with {wanted}: {available}."
    if not gpu_counts:
        return NO_WORKER
    return WAITING_FOR_TRIALS if run.trials_awaited else None
