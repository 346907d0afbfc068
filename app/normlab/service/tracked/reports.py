"""Starting a tracked run, and taking in its events and weights. Any request may be sent twice."""

import uuid
from pathlib import Path

from safetensors import SafetensorError, safe_open
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.diagnosis import Finding
from normlab.errors import Deleted, Forbidden, Invalid, NotFound
from normlab.records import WEIGHTS_FILE, CheckpointRef, Scores
from normlab.schema.events import (
    Diagnosed,
    Ended,
    Missing,
    Noticed,
    Progress,
    Started,
    TrackedEvent,
    TrackingRequest,
    Unfinished,
)
from normlab.service import ingest, quotas
from normlab.service.context import Service
from normlab.service.queue import transitions
from normlab.service.store import discards, logs
from normlab.service.store.checkpoints import run_folder
from normlab.service.store.columns import now
from normlab.service.store.files import describe_files
from normlab.service.store.tables import Checkpoint, Experiment, Run, Tracking, TrackingKey
from normlab.service.tracked import guards
from normlab.service.tracked.ranking import update_score


def start(service: Service, key: str, request: TrackingRequest) -> int:
    """The id of the run with this key, which is made unless it exists."""

    def find_or_make() -> int:
        with service.database.writing() as session:
            if session.get(TrackingKey, key):
                return find(service, session, key)[0].id
            session.add(TrackingKey(key=key))
            run = _new_run(key, request, service.settings.lease_seconds)
            run.owner = service.caller.name
            run.experiment_id = _experiment_named(session, request.name, run.owner).id
            session.add(run)
            session.flush()
            logs.write(session, run.id, "Tracking began.")
            return run.id

    try:
        return find_or_make()
    except IntegrityError:  # Another request has just made the experiment, or the run.
        return find_or_make()


def report(
    service: Service, key: str, events: list[TrackedEvent], *, skip_full_series: bool = False
) -> tuple[int, dict[str, str]]:
    """Store all of the events or none. Returns the run's id, and the series that were skipped, with why."""
    guards.check_events(events, service.settings)
    skipped: dict[str, str] = {}
    with service.database.writing() as session:
        run, tracking = find(service, session, key, lock=True)
        if run.kind == "tracked" and not tracking.has_ended:
            transitions.hear_from(session, run, service.settings.lease_seconds)
        stored = []
        for event in events:
            if skip_full_series and isinstance(event, Progress):
                skipped |= guards.series_past_limits(session, run, tracking, event, service.settings)
                kept = {name: series for name, series in event.series.items() if name not in skipped}
                event = event.model_copy(update={"series": kept})
            elif isinstance(event, Progress):
                guards.check_series_count({*tracking.series, *event.series}, service.settings)
            _record(session, run, tracking, event)
            stored.append(event)
        guards.check_totals(session, run, stored, service.settings)
        update_score(session, run, tracking, stored)
        return run.id, skipped


def keep_weights(service: Service, key: str, ref: CheckpointRef, step: int, upload: Path) -> Checkpoint:
    """Make the folder `upload`, which holds `WEIGHTS_FILE`, the run's checkpoint `ref`."""
    try:
        safe_open(
            upload / WEIGHTS_FILE, "numpy"
        )  # It checks the header against the file, and reads no tensor.
    except SafetensorError as error:
        raise Invalid.at("body", f"Weights must be in the safetensors format ({error}).") from None

    with service.database.reading() as session:
        of_run = run_folder(find(service, session, key)[0].id)
    folder = f"{of_run}/{ref}-{uuid.uuid4().hex}"
    files = describe_files(upload)
    quotas.require_room(service, files[0].size)
    discards.put_provisionally(service.database, service.storage, upload, folder)
    try:
        with service.database.writing() as session:
            run, _ = find(service, session, key, lock=True)
            replaced = session.scalars(select(Checkpoint.folder).filter_by(run_id=run.id, ref=ref)).all()
            discards.add(session, replaced)
            discards.keep(session, folder)
            ingest.keep_checkpoint(
                session, run, [ref], step=step, scores=Scores(), folder=folder, files=files
            )
            kept = session.get_one(Checkpoint, (run.id, ref))
    except NotFound:
        discards.remove_early(service.storage, [of_run])
        raise
    discards.remove_early(service.storage, replaced)
    return kept


def find(service: Service, session: Session, key: str, *, lock: bool = False) -> tuple[Run, Tracking]:
    query = select(Run).where(Run.id == select(Tracking.run_id).filter_by(key=key).scalar_subquery())
    run = session.scalar(query.with_for_update() if lock else query)
    if run is None or run.tracking is None:
        if session.get(TrackingKey, key):
            raise Deleted(f"The run with the key {key} was deleted.")
        raise NotFound(f"No run has the key {key}. It was started on another service, or not at all.")
    service.caller.require_own(run, f"Run {run.id}")
    attempt = (run.id, run.attempt) if run.kind == "script" else None
    if service.caller.attempt != attempt or (attempt and run.status != "running"):
        raise Forbidden(f"Only its own script can report to run {run.id}, and only while it runs.")
    return run, run.tracking


def _experiment_named(session: Session, name: str, owner: str) -> Experiment:
    """Each person has their own, so that nobody's runs change a colleague's summary."""
    experiment = session.scalar(select(Experiment).filter_by(kind="tracked", name=name, owner=owner))
    if experiment is None:
        experiment = Experiment(kind="tracked", name=name, owner=owner, spec={}, warnings=[])
        session.add(experiment)
        session.flush()
    return experiment


def _new_run(key: str, request: TrackingRequest, lease_seconds: float) -> Run:
    return Run(
        kind="tracked",
        tracking=Tracking(key=key, rank_by=request.rank_by, higher_is_better=request.higher_is_better),
        name=request.run_name,
        tags=sorted(set(request.tags)),
        notes=request.notes,
        parameters=request.parameters,
        seed=request.seed,
        total_steps=request.total_steps or 0,
        status="running",
        lease_expires_at=now(lease_seconds),
        started_at=request.started_at or now(),
        spec={},
        dataset_hash="",
        priority=0,
        wanted_device="auto",
        ranks=1,
    )


def _record(session: Session, run: Run, tracking: Tracking, event: TrackedEvent) -> None:
    match event:
        case Noticed(finding=finding):
            if all(finding.code != earlier.code for earlier in tracking.findings):
                tracking.findings = [*tracking.findings, _without_fix(finding)]
                logs.write(session, run.id, finding.message)
                _update_health(run, tracking)
        case Diagnosed(diagnosis=diagnosis):
            findings = [_without_fix(finding) for finding in diagnosis.findings]
            tracking.diagnosis = diagnosis.model_copy(update={"findings": findings})
            run.measurements = event.measurements
            _update_health(run, tracking)
        case Ended() | Unfinished() if run.kind == "script":
            pass  # Its exit status decides.
        case Started() if run.kind == "script":
            run.device = event.device  # Its worker knows the rest better.
        case Ended():
            if not tracking.has_ended:
                tracking.has_ended = True
                run.total_steps = run.total_steps or run.step
                transitions.end_tracked(session, run, event)
                _update_health(run, tracking)
        case Unfinished():
            if not tracking.has_ended:
                transitions.await_records(session, run, event.running_until)
        case Missing():
            run.missing = event.reasons
        case Progress():
            tracking.series = sorted({*tracking.series, *event.series})
            ingest.record(session, run, event)
        case _:
            ingest.record(session, run, event)


def note_end_of_script(run: Run) -> None:
    assert run.tracking is not None
    run.tracking.has_ended = True
    _update_health(run, run.tracking)


def _update_health(run: Run, tracking: Tracking) -> None:
    """Once a run has ended, a diagnosis of earlier weights says nothing of its health."""
    step = tracking.diagnosis.step if tracking.diagnosis else None
    if tracking.has_ended and step is not None and step < run.step:
        severities = {finding.severity for finding in tracking.findings}
        run.health = "error" if "error" in severities else "warning" if "warning" in severities else None
    else:
        ingest.update_health(run)


def _without_fix(finding: Finding) -> Finding:
    """A fix is a patch to a spec, which a tracked run does not have."""
    return finding.model_copy(update={"fix": None})
