"""What event streams and waiting requests follow. A few queries tell the state of all of it."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from normlab.records import Record, Status
from normlab.service.store.runs import count_by_status
from normlab.service.store.tables import Experiment, Prediction, Run
from normlab.service.store.workers import list_workers


class Activity(Record):
    run_counts: dict[Status, int]
    running_steps: dict[int, int]
    """The step of each running run, by its id."""
    workers: int


@dataclass(frozen=True)
class RunTopic:
    """Its state only shows whether the run has changed."""

    run_id: int


@dataclass(frozen=True)
class ActivityTopic:
    """Its state is the `Activity` of one experiment, or of all."""

    experiment_id: int | None


@dataclass(frozen=True)
class PredictionTopic:
    """Its state is the prediction's status."""

    prediction_id: int


Topic = RunTopic | ActivityTopic | PredictionTopic


def read_states(session: Session, topics: Collection[Topic]) -> dict[Topic, object]:
    """None for what does not exist."""
    workers = tuple(worker.name for worker in list_workers(session))
    states: dict[Topic, object] = dict.fromkeys(topics)
    if run_ids := [topic.run_id for topic in topics if isinstance(topic, RunTopic)]:
        states |= {RunTopic(key): state for key, state in _run_versions(session, run_ids, workers).items()}
    if narrowed := [topic.experiment_id for topic in topics if isinstance(topic, ActivityTopic)]:
        states |= {
            ActivityTopic(key): state for key, state in _activities(session, narrowed, len(workers)).items()
        }
    if awaited := [topic.prediction_id for topic in topics if isinstance(topic, PredictionTopic)]:
        statuses = session.execute(select(Prediction.id, Prediction.status).where(Prediction.id.in_(awaited)))
        states |= {PredictionTopic(key): status for key, status in statuses}
    return states


def _run_versions(session: Session, run_ids: list[int], workers: tuple[str, ...]) -> dict[int, Hashable]:
    """Beside its own row, a run shows its experiment's name and, while it is queued, what it waits for."""
    query = select(Run.id, Run.revision, Run.status, Experiment.name).join(Experiment)
    return {
        run_id: (revision, name, workers if status == "queued" else None)
        for run_id, revision, status, name in session.execute(query.where(Run.id.in_(run_ids)))
    }


def _activities(
    session: Session, experiment_ids: list[int | None], workers: int
) -> dict[int | None, Activity]:
    counts: defaultdict[int | None, dict[Status, int]] = defaultdict(dict)
    steps: defaultdict[int | None, dict[int, int]] = defaultdict(dict)
    if None in experiment_ids:
        counts[None] = count_by_status(session)
    if named := [each for each in experiment_ids if each is not None]:
        groups = (Run.experiment_id, Run.status)
        listed = Run.experiment_id.in_(named), Run.trial.is_(None)
        counted = select(*groups, func.count()).where(*listed).group_by(*groups)
        for experiment_id, status, count in session.execute(counted):
            counts[experiment_id][status] = count
    running = select(Run.experiment_id, Run.id, Run.step).filter_by(status="running")
    for experiment_id, run_id, step in session.execute(running):
        steps[experiment_id][run_id] = steps[None][run_id] = step
    return {
        each: Activity(run_counts=counts[each], running_steps=steps[each], workers=workers)
        for each in experiment_ids
    }
