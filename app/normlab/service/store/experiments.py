"""Finding and listing experiments. An experiment's status, progress and score derive from its runs."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, case, func, or_, select
from sqlalchemy.orm import Session, load_only, selectinload

from normlab.answers import ExperimentOverview
from normlab.diagnosis.findings import HEALTH_PRECEDENCE, Health, worst_health
from normlab.errors import NotFound
from normlab.records import FINISHED, Status
from normlab.service.store.paging import PageRequest, SortKey, read_page
from normlab.service.store.tables import Experiment, ExperimentTag, Run, RunTag
from normlab.summary import best_run, ranking_metric
from normlab.text import caseless

# An experiment has the first of these that any of its runs has. Of its trials, only a running one counts.
STATUS_PRECEDENCE: tuple[Status, ...] = ("running", "queued", "paused", "failed", "cancelled", "succeeded")


def overview_of(experiment: Experiment) -> ExperimentOverview:
    runs = experiment.runs
    counts = Counter(run.status for run in runs)
    trials, trials_to_come = experiment.trials, _trials_to_come(experiment)
    is_trying = any(trial.status == "running" for trial in trials)
    metric = ranking_metric(runs)
    best = best_run(runs, metric)
    return ExperimentOverview(
        id=experiment.id,
        name=experiment.name,
        kind=experiment.kind,
        tags=experiment.tags,
        notes=experiment.notes,
        status="running" if is_trying else min(counts, key=STATUS_PRECEDENCE.index),
        run_counts=counts,
        trials=len(trials) + len(trials_to_come),
        trials_ended=sum(trial.status in FINISHED for trial in trials),
        progress=_progress([*runs, *trials], sum(trials_to_come)),
        datasets=sorted({run.dataset for run in runs if run.dataset}),
        best_run_id=best.id if best else None,
        metric=metric,
        best_score=best.score if best else None,
        best_val_accuracy=max(
            (run.val_accuracy for run in runs if run.val_accuracy is not None), default=None
        ),
        health=worst_health(run.health for run in runs),
        origin_run_id=experiment.origin_run_id,
        created_at=experiment.created_at,
    )


def _trials_to_come(experiment: Experiment) -> list[int]:
    """The steps of each, which are taken to be those of the runs that wait for it."""
    made = Counter(trial.point for trial in experiment.trials)
    waiting = {run.point: run for run in experiment.runs if run.trials_awaited and run.status not in FINISHED}
    return [
        run.total_steps for point, run in waiting.items() for _ in range(run.trials_awaited - made[point])
    ]


def _progress(runs: Sequence[Run], steps_to_come: int) -> float:
    """A tracked run may overshoot its total, or have none: that one counts once it has ended."""
    totals = [run.total_steps or max(run.step, 1) for run in runs]
    done = (
        total if run.status in FINISHED else min(run.step, run.total_steps)
        for run, total in zip(runs, totals, strict=True)
    )
    return sum(done) / (sum(totals) + steps_to_come)


def _over_runs(aggregate: ColumnElement[Any]) -> ColumnElement[Any]:
    counts = or_(Run.trial.is_(None), Run.status == "running")
    return select(aggregate).where(Run.experiment_id == Experiment.id, counts).scalar_subquery()


def _first_rank(column: Any, precedence: Sequence[str]) -> ColumnElement[int]:
    return _over_runs(func.min(case({value: rank for rank, value in enumerate(precedence)}, value=column)))


SORT_KEYS = {
    "id": SortKey(Experiment.id, int),
    "name": SortKey(Experiment.caseless_name, str),
    "best_val_accuracy": SortKey(_over_runs(func.max(Run.val_accuracy)), float),
    "val_rank": SortKey(_over_runs(func.min(Run.val_sort_key)), float),
}


def find_experiment(session: Session, experiment_id: int) -> Experiment:
    """With its runs loaded."""
    with_runs = selectinload(Experiment.runs).options(
        selectinload(Run.interruptions), selectinload(Run.tag_rows)
    )
    experiment = session.get(Experiment, experiment_id, options=[with_runs])
    if experiment is None:
        raise NotFound(f"There is no experiment {experiment_id}.")
    return experiment


def list_experiments(
    session: Session,
    page: PageRequest,
    *,
    search: str | None = None,
    statuses: Collection[Status] = (),
    dataset: str | None = None,
    health: Health | None = None,
    tags: Collection[str] = (),
) -> tuple[list[ExperimentOverview], str | None]:
    query = select(Experiment).options(
        load_only(
            Experiment.name,
            Experiment.kind,
            Experiment.notes,
            Experiment.origin_run_id,
            Experiment.created_at,
        ),
        selectinload(Experiment.tag_rows),
        selectinload(Experiment.runs).load_only(
            Run.status,
            Run.step,
            Run.total_steps,
            Run.dataset,
            Run.val_accuracy,
            Run.metric,
            Run.score,
            Run.health,
            Run.point,
            Run.trials_awaited,
        ),
        selectinload(Experiment.trials).load_only(Run.status, Run.step, Run.total_steps, Run.point),
    )
    for tag in tags:
        its_own = Experiment.id.in_(select(ExperimentTag.experiment_id).filter_by(tag=tag))
        of_a_run = Experiment.id.in_(select(Run.experiment_id).join(RunTag).where(RunTag.tag == tag))
        query = query.where(or_(its_own, of_a_run))
    if search:
        query = query.where(Experiment.caseless_name.contains(caseless(search), autoescape=True))
    if statuses:
        ranks = [STATUS_PRECEDENCE.index(status) for status in statuses]
        query = query.where(_first_rank(Run.status, STATUS_PRECEDENCE).in_(ranks))
    if dataset is not None:
        query = query.where(Experiment.runs.any(dataset=dataset))
    if health is not None:
        query = query.where(_first_rank(Run.health, HEALTH_PRECEDENCE) == HEALTH_PRECEDENCE.index(health))
    rows, next_token = read_page(session, query, SORT_KEYS, page)
    return [overview_of(row.Experiment) for row in rows], next_token
