"""Finding and listing experiments. An experiment's status, progress and score derive from its runs."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict, Unpack

from sqlalchemy import ColumnElement, Select, and_, case, exists, func, or_, select
from sqlalchemy.orm import Session, load_only, object_session, selectinload

from normlab.comparison.tuning.trials import RAN_TO_AN_END
from normlab.diagnosis.findings import HEALTH_PRECEDENCE, Health, worst_health
from normlab.errors import NotFound
from normlab.records import FINISHED, RunKind, Status
from normlab.schema.answers import ExperimentOverview
from normlab.service.store.paging import ANY_ORIGIN, Origin, PageRequest, SortKey, read_page
from normlab.service.store.runs import COMPARABLE
from normlab.service.store.tables import Experiment, ExperimentTag, Run, RunTag
from normlab.service.tracked.ranking import shared_ranking
from normlab.text import caseless

# An experiment has the first of these that any of its runs has. Of its trials, only a running one counts.
STATUS_PRECEDENCE: tuple[Status, ...] = ("running", "queued", "paused", "failed", "cancelled", "succeeded")
# For this long after one of its jobs has ended, an experiment that has more to do is still running.
BETWEEN_JOBS = timedelta(seconds=30)


def overview_of(experiment: Experiment) -> ExperimentOverview:
    runs = experiment.runs
    counts = Counter(run.status for run in runs)
    trials, session = experiment.trials, object_session(experiment)
    assert session is not None
    ranking = shared_ranking(session, runs)
    best = ranking.best(runs)
    unfinished = [run for run in runs if run.status not in FINISHED]
    return ExperimentOverview(
        id=experiment.id,
        name=experiment.name,
        owner=experiment.owner,
        kind=experiment.kind,
        tags=experiment.tags,
        notes=experiment.notes,
        status=_status(experiment),
        run_counts=counts,
        trials=len(trials) + len(_trials_not_made(runs, trials)),
        trials_ended=sum(trial.status in RAN_TO_AN_END for trial in trials),
        progress=_progress([*runs, *trials], _trials_not_made(unfinished, trials), experiment.kind),
        datasets=sorted({run.dataset for run in runs if run.dataset}),
        best_run_id=best.id if best else None,
        metric=ranking.metric,
        best_score=ranking.scores[best.id] if best else None,
        best_val_accuracy=max(
            (run.val_accuracy for run in runs if run.val_accuracy is not None), default=None
        ),
        health=worst_health(run.health for run in runs),
        origin_run_id=experiment.origin_run_id,
        created_at=experiment.created_at,
    )


def _status(experiment: Experiment) -> Status:
    """`_status_rank` is the same in SQL."""
    status = min((run.status for run in experiment.runs), key=STATUS_PRECEDENCE.index)
    jobs, lately = [*experiment.runs, *experiment.trials], datetime.now(UTC) - BETWEEN_JOBS
    has_just_worked = any(
        job.status in RAN_TO_AN_END and job.finished_at and job.finished_at > lately for job in jobs
    )
    is_running = any(job.status == "running" for job in jobs) or (status == "queued" and has_just_worked)
    return "running" if is_running else status


def _trials_not_made(runs: Sequence[Run], trials: Sequence[Run]) -> list[int]:
    """The steps of each, which are taken to be those of the runs that wait for it."""
    made = Counter(trial.point for trial in trials)
    waiting = {run.point: run for run in runs if run.trials_awaited}
    return [
        run.total_steps for point, run in waiting.items() for _ in range(run.trials_awaited - made[point])
    ]


def _progress(runs: Sequence[Run], trials_to_come: Sequence[int], kind: RunKind) -> float:
    """A tracked run may overshoot its total, or have none: that one counts once it has ended."""
    if kind == "script":  # It tells its steps only once it runs, so each run counts alike.
        shares = (
            1 if run.status in FINISHED else min(run.step / (run.total_steps or math.inf), 1) for run in runs
        )
        return sum(shares) / (len(runs) + len(trials_to_come))
    totals = [run.total_steps or max(run.step, 1) for run in runs]
    done = (
        total if run.status in FINISHED else min(run.step, run.total_steps)
        for run, total in zip(runs, totals, strict=True)
    )
    return sum(done) / (sum(totals) + sum(trials_to_come))


def _over_runs(aggregate: ColumnElement[Any]) -> ColumnElement[Any]:
    counts = or_(Run.trial.is_(None), Run.status == "running")
    return select(aggregate).where(Run.experiment_id == Experiment.id, counts).scalar_subquery()


def _first_rank(column: Any, precedence: Sequence[str]) -> ColumnElement[int]:
    return _over_runs(func.min(case({value: rank for rank, value in enumerate(precedence)}, value=column)))


def _status_rank() -> ColumnElement[int]:
    rank, lately = _first_rank(Run.status, STATUS_PRECEDENCE), datetime.now(UTC) - BETWEEN_JOBS
    has_just_worked = exists().where(
        Run.experiment_id == Experiment.id, Run.status.in_(RAN_TO_AN_END), Run.finished_at > lately
    )
    is_between_jobs = and_(rank == STATUS_PRECEDENCE.index("queued"), has_just_worked)
    return case((is_between_jobs, STATUS_PRECEDENCE.index("running")), else_=rank)


SORT_KEYS = {
    "id": SortKey(Experiment.id, int),
    "name": SortKey(Experiment.caseless_name, str),
    "best_val_accuracy": SortKey(_over_runs(func.max(Run.val_accuracy)), float),
    "val_rank": SortKey(_over_runs(func.min(Run.val_sort_key)), float, _over_runs(func.max(COMPARABLE))),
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


class ExperimentFilter(TypedDict, total=False):
    search: str | None
    statuses: Collection[Status]
    dataset: str | None
    health: Health | None
    tags: Collection[str]
    origin: Origin


def list_experiments(
    session: Session, page: PageRequest, **wanted: Unpack[ExperimentFilter]
) -> tuple[list[ExperimentOverview], str | None]:
    query = _matching(wanted).options(
        load_only(
            Experiment.name,
            Experiment.owner,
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
            Run.finished_at,
        ),
        selectinload(Experiment.trials).load_only(
            Run.status, Run.step, Run.total_steps, Run.point, Run.finished_at
        ),
    )
    rows, next_token = read_page(session, query, SORT_KEYS, page)
    return [overview_of(row.Experiment) for row in rows], next_token


def count_experiments(session: Session, **wanted: Unpack[ExperimentFilter]) -> int:
    return session.execute(_matching(wanted).with_only_columns(func.count(Experiment.id))).scalar_one()


def _matching(wanted: ExperimentFilter) -> Select[Any]:
    query = wanted.get("origin", ANY_ORIGIN).narrow(select(Experiment), Experiment)
    for tag in wanted.get("tags", ()):
        its_own = Experiment.id.in_(select(ExperimentTag.experiment_id).filter_by(tag=tag))
        of_a_run = Experiment.id.in_(select(Run.experiment_id).join(RunTag).where(RunTag.tag == tag))
        query = query.where(or_(its_own, of_a_run))
    if search := wanted.get("search"):
        query = query.where(Experiment.caseless_name.contains(caseless(search), autoescape=True))
    if statuses := wanted.get("statuses"):
        ranks = [STATUS_PRECEDENCE.index(status) for status in statuses]
        query = query.where(_status_rank().in_(ranks))
    if (dataset := wanted.get("dataset")) is not None:
        query = query.where(Experiment.runs.any(dataset=dataset))
    if (health := wanted.get("health")) is not None:
        query = query.where(_first_rank(Run.health, HEALTH_PRECEDENCE) == HEALTH_PRECEDENCE.index(health))
    return query
