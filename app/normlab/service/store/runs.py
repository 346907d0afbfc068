"""Finding and listing runs. A trial can be found by its id, but is in no list or count."""

from collections.abc import Collection
from typing import Any, TypedDict, Unpack

from sqlalchemy import Double, Select, Text, case, cast, func, or_, select, union
from sqlalchemy.orm import Session, joinedload, selectinload

from normlab.diagnosis import Health
from normlab.errors import NotFound
from normlab.records import Status
from normlab.scores.metrics import METRICS
from normlab.service.store.paging import ANY_ORIGIN, Origin, PageRequest, SortKey, json_text, read_page
from normlab.service.store.tables import Experiment, ExperimentTag, Run, RunTag

# Scores compare only on one dataset and by one metric. A tracked run's experiment stands for its data.
COMPARABLE = func.coalesce(
    Run.dataset + "/", "/" + cast(Run.experiment_id, Text) + "/", type_=Text
) + func.coalesce(json_text(Run.metric, "name"), "")


def _by_score(split: str, name: str) -> SortKey:
    text = json_text(Run.results, "scores", split, name)
    return SortKey(case((text.not_in(["NaN", "Infinity", "-Infinity"]), cast(text, Double))), float)


SORT_KEYS = {
    "id": SortKey(Run.id, int),
    "priority": SortKey(Run.priority, int),
    "val_rank": SortKey(Run.val_sort_key, float, COMPARABLE),
    "test_rank": SortKey(Run.test_sort_key, float, COMPARABLE),
    **{f"{split}_{name}": _by_score(split, name) for split in ("val", "test") for name in METRICS},
    # Tracked runs have accuracies too, but no results.
    "val_accuracy": SortKey(Run.val_accuracy, float),
    "test_accuracy": SortKey(Run.test_accuracy, float),
}


def find_run(session: Session, run_id: int, *, lock: bool = False) -> Run:
    run = session.get(Run, run_id, with_for_update=lock or None)
    if run is None:
        raise NotFound(f"There is no run {run_id}.")
    return run


class RunFilter(TypedDict, total=False):
    experiment_id: int | None
    statuses: Collection[Status]
    dataset: str | None
    health: Health | None
    tags: Collection[str]
    origin: Origin


def list_runs(
    session: Session, page: PageRequest, **wanted: Unpack[RunFilter]
) -> tuple[list[Run], str | None]:
    query = _matching(wanted).options(
        selectinload(Run.interruptions),
        selectinload(Run.tag_rows),
        joinedload(Run.experiment).load_only(Experiment.name),
    )
    rows, next_token = read_page(session, query, SORT_KEYS, page)
    return [row.Run for row in rows], next_token


def count_runs(session: Session, **wanted: Unpack[RunFilter]) -> int:
    return session.execute(_matching(wanted).with_only_columns(func.count(Run.id))).scalar_one()


def _matching(wanted: RunFilter) -> Select[Any]:
    equal = {name: wanted.get(name) for name in ("experiment_id", "dataset", "health")}
    query = select(Run).filter_by(
        trial=None, **{name: value for name, value in equal.items() if value is not None}
    )
    for tag in wanted.get("tags", ()):
        its_own = Run.id.in_(select(RunTag.run_id).filter_by(tag=tag))
        its_experiments = Run.experiment_id.in_(select(ExperimentTag.experiment_id).filter_by(tag=tag))
        query = query.where(or_(its_own, its_experiments))
    if statuses := wanted.get("statuses"):
        query = query.where(Run.status.in_(statuses))
    return wanted.get("origin", ANY_ORIGIN).narrow(query, Run)


def list_tags(session: Session) -> list[str]:
    """Those of runs and of experiments."""
    return sorted(
        session.scalars(union(select(RunTag.tag).join(Run), select(ExperimentTag.tag).join(Experiment)))
    )


def count_by_status(session: Session) -> dict[Status, int]:
    query = select(Run.status, func.count()).filter_by(trial=None).group_by(Run.status)
    return dict(session.execute(query).all())
