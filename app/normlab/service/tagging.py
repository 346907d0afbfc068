"""Naming, tagging and annotating runs and experiments, and changing their priority."""

from sqlalchemy import update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.errors import Conflict, Invalid, NotFound
from normlab.records import FINISHED
from normlab.schema.tags import MAX_TAGS, LabelChanges
from normlab.service.context import Service
from normlab.service.experiments import audited, lock_own_runs
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Experiment, Run


def label_run(service: Service, run_id: int, changes: LabelChanges) -> None:
    with service.database.writing() as session:
        if changes.priority is not None:
            run = find_run(session, run_id)
            service.caller.require_own(run, f"Run {run_id}")
            its_own = [
                each
                for each in lock_own_runs(service, session, run.experiment_id)
                if each is run or (run.trials_awaited and each.trial is not None and each.point == run.point)
            ]
            _prioritize(service, session, its_own, run, changes.priority)
        run = find_run(session, run_id, lock=True)
        service.caller.require_own(run, f"Run {run_id}")
        if changes.name is not None:
            run.name = changes.name or None
        _annotate(run, changes)
        run.revision += 1  # Its tags are in another table.


def label_experiment(service: Service, experiment_id: int, changes: LabelChanges) -> None:
    if changes.name == "":
        raise Invalid.at("name", "An experiment needs a name.")
    try:
        with service.database.writing() as session:
            if changes.priority is not None:
                runs = lock_own_runs(service, session, experiment_id)
                _prioritize(service, session, runs, runs[0].experiment, changes.priority)
            experiment = session.get(Experiment, experiment_id, with_for_update=True)
            if experiment is None:
                raise NotFound(f"There is no experiment {experiment_id}.")
            service.caller.require_own(experiment, f"Experiment {experiment_id}")
            experiment.name = changes.name or experiment.name
            _annotate(experiment, changes)
    except IntegrityError:
        raise Conflict(
            f"Tracked runs find their experiment by its name, and another is called {changes.name!r}."
        ) from None


def _prioritize(
    service: Service, session: Session, runs: list[Run], subject: Run | Experiment, priority: int
) -> None:
    name = audited(subject)[0]
    if not (unfinished := [run.id for run in runs if run.status not in FINISHED and run.kind != "tracked"]):
        raise Conflict(f"Nothing of {name} waits for a worker, so it has no use for a priority.")
    change = update(Run).where(Run.id.in_(unfinished)).values(priority=priority)
    if service.caller.role == "admin":
        change = change.values(admin_priority=priority)
        service.caller.audit(session, "granted", name, f"priority {priority}")
    session.execute(change)


def _annotate(row: Run | Experiment, changes: LabelChanges) -> None:
    if changes.notes is not None:
        row.notes = changes.notes
    tags = {*(row.tags if changes.tags is None else changes.tags), *changes.add_tags} - {*changes.remove_tags}
    if len(tags) > MAX_TAGS:
        raise Invalid.at("add_tags", f"That makes {len(tags)} tags, and the limit is {MAX_TAGS}.")
    row.tags = sorted(tags)
