"""Names for checkpoints. A name has numbered versions, and by itself means the current one."""

import re
from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.errors import Conflict, Invalid, NotFound
from normlab.records import CheckpointRef
from normlab.schema.publishing import MODEL_NAME, ONNX_FILE, Export, NewPublication, Publication
from normlab.service.context import Service
from normlab.service.describe import NO_WORKER
from normlab.service.store import tables
from normlab.service.store.checkpoints import find_checkpoint
from normlab.service.store.runs import find_run
from normlab.service.store.workers import list_workers

_PUBLISHED = (
    select(tables.Publication).where(tables.Publication.run_id.is_not(None)).order_by("name", "version")
)


def list_versions(session: Session, name: str | None = None) -> list[Publication]:
    query = _PUBLISHED if name is None else _PUBLISHED.filter_by(name=name)
    return [Publication.model_validate(row) for row in session.scalars(query)]


def find(session: Session, label: str) -> Publication:
    """By `churn` or by `churn@2`."""
    return Publication.model_validate(_choose(_versions(session, label), label))


def publish(service: Service, new: NewPublication) -> Publication:
    if not re.fullmatch(MODEL_NAME, new.name):
        raise Invalid.at("name", "must start with a letter, and have up to 100 letters, digits and _ . -")
    try:
        with service.database.writing() as session:
            run = find_run(session, new.run_id, lock=True)
            service.caller.require_own(run, f"Run {run.id}")  # It can then no longer be deleted.
            ref = _settled_checkpoint(session, run, new.ref, "published").ref
            earlier = _versions(session, new.name, service)
            last = session.scalar(select(func.max(tables.Publication.version)).filter_by(name=new.name))
            owner = earlier[0].owner if earlier else run.owner
            row = tables.Publication(
                name=new.name, version=(last or 0) + 1, run_id=run.id, ref=ref, owner=owner
            )
            return _make_current(service, session, row, earlier, "published")
    except IntegrityError:
        raise Conflict(f"Somebody has just changed {new.name}. Look at it, and try again.") from None


def roll_back(service: Service, label: str) -> Publication:
    """To the version that `label` names, or else to the one before the current."""
    with service.database.writing() as session:
        versions = _versions(session, label, service)
        row = _choose(versions, label)
        if "@" not in label:
            if row is versions[0]:
                raise Conflict(f"{label} is at version {row.version}, and has no earlier one.")
            row = versions[versions.index(row) - 1]
        return _make_current(service, session, row, versions, "went back to")


def withdraw(service: Service, label: str) -> None:
    """One version, or by the bare name all of them."""

    def change(session: Session) -> None:
        versions = _versions(session, label, service)
        named = _choose(versions, label)
        if "@" in label and named.is_current and len(versions) > 1:
            raise Conflict(f"{named.name} means {label} now. Publish or go back to another version first.")
        for row in [named] if "@" in label else versions:
            service.caller.audit(
                session, "withdrew", f"{row.name}@{row.version}", f"run {row.run_id}, {row.ref}"
            )
            row.run_id, row.is_current = None, False

    service.database.write_even_if_full(change)


def export_onnx(service: Service, run_id: int, ref: str) -> Export:
    """Queue the export if need be, and say how far it is. After a failure, the next call starts anew."""
    with service.database.writing() as session:
        checkpoint = _settled_checkpoint(session, find_run(session, run_id, lock=True), ref, "exported")
        if file := next((file for file in checkpoint.files if file.name == ONNX_FILE), None):
            return Export(status="succeeded", file=file)
        name = _first_name(session, checkpoint)
        job = session.scalar(select(tables.Export).filter_by(run_id=run_id, ref=name))
        if job is None:
            session.add(
                job := tables.Export(run_id=run_id, ref=name, owner=service.caller.name, status="queued")
            )
        elif job.error:
            session.delete(job)
        waiting_for = None if list_workers(session) else NO_WORKER
    if job.error:
        raise Conflict(f"The export of run {run_id} to ONNX has failed. {job.error.message}")
    service.reconciler.nudge()
    # One that has succeeded since the checkpoint was read is seen with its file by the next call.
    return Export(status="queued" if job.status == "queued" else "running", waiting_for=waiting_for)


def _first_name(session: Session, checkpoint: tables.Checkpoint) -> CheckpointRef:
    """`best` and `last` may share a folder, which must get only one export."""
    names = select(tables.Checkpoint.ref).filter_by(run_id=checkpoint.run_id, folder=checkpoint.folder)
    return min(session.scalars(names))


def _settled_checkpoint(session: Session, run: tables.Run, ref: str, action: str) -> tables.Checkpoint:
    if run.kind != "trained":
        cause = "it is tracked, so " * (run.kind == "tracked")
        raise Conflict(f"Run {run.id} cannot be {action}: {cause}only its own script has its network.")
    if run.status not in ("succeeded", "cancelled"):
        raise Conflict(f"Run {run.id} cannot be {action}: its status is {run.status}.")
    return find_checkpoint(session, run.id, ref)


def _versions(session: Session, label: str, changer: Service | None = None) -> Sequence[tables.Publication]:
    query = _PUBLISHED.filter_by(name=label.partition("@")[0])
    rows = session.scalars(query.with_for_update() if changer else query).all()
    if changer and rows:
        changer.caller.require_own(rows[0], f"The name {rows[0].name}")
    return rows


def _choose(versions: Sequence[tables.Publication], label: str) -> tables.Publication:
    for row in versions:
        if label == f"{row.name}@{row.version}" or (label == row.name and row.is_current):
            return row
    known = ", ".join(str(row.version) for row in versions)
    advice = f"Its versions are {known}." if known else "`normlab published` lists what is."
    raise NotFound(f"Nothing is published as {label[:120]!r}. {advice}")


def _make_current(
    service: Service,
    session: Session,
    row: tables.Publication,
    versions: Sequence[tables.Publication],
    action: str,
) -> Publication:
    for each in versions:
        each.is_current = False
    session.flush()
    row.is_current = True
    session.add(row)
    service.caller.audit(session, action, f"{row.name}@{row.version}", f"run {row.run_id}, {row.ref}")
    session.flush()
    return Publication.model_validate(row)
