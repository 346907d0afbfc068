"""The weights that runs start from.

A checkpoint that a run starts from is copied first. The copy outlives its own run, and goes with the last
run that started from it.
"""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from sqlalchemy import delete, exists
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.datasets.format import Manifest
from normlab.errors import Conflict
from normlab.records import FINISHED, RECOMMENDED, WEIGHTS_FILE
from normlab.service import datasets, models
from normlab.service.context import Service
from normlab.service.deleting import delete_with_files
from normlab.service.queue import transitions
from normlab.service.scratch import scratch_folder
from normlab.service.store import discards
from normlab.service.store.checkpoints import find_checkpoint
from normlab.service.store.files import sha256_of
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Model, Run, RunSource, StartingPoint
from normlab.spec import DataFacts, Network, NetworkPlan, Spec, plan_network
from normlab.spec.architecture import Architecture
from normlab.spec.network import StartFrom
from normlab.spec.sources import CheckpointFacts, ModelFacts, Weights


def stored_weights(service: Service) -> Weights:
    """For one planning: it remembers what it has looked up."""

    @cache
    def model_facts(name: str) -> ModelFacts:
        with service.database.reading() as session:
            row = models.find(session, name)
            return ModelFacts(row.architecture, row.has_trained_statistics)

    @cache
    def checkpoint_facts(start: StartFrom) -> CheckpointFacts:
        with service.database.reading() as session:
            point = session.get(StartingPoint, (start.run, start.ref)) or _in_its_run(session, start)
            return CheckpointFacts(
                Network.model_validate(point.network), Manifest.model_validate(point.manifest).facts()
            )

    return Weights(model_facts, checkpoint_facts)


def with_named_start(service: Service, spec: Spec) -> Spec:
    """With the name of the recommended checkpoint, which stays true after its run has been deleted."""
    if (start := spec.network.start_from) is None or start.ref != RECOMMENDED:
        return spec
    with service.database.reading() as session:
        named = StartFrom(run=start.run, ref=find_checkpoint(session, start.run, start.ref).ref)
    return spec.model_copy(update={"network": spec.network.model_copy(update={"start_from": named})})


def keep_starting_points(service: Service, specs: Iterable[Spec]) -> None:
    """Call it before the transaction that adds their runs, which should not wait for the copying."""
    for start in {spec.network.start_from for spec in specs if spec.network.start_from}:
        with service.database.reading() as session:
            if session.get(StartingPoint, (start.run, start.ref)):
                continue
            point = _in_its_run(session, start)
        _copy_weights(service, point)
        try:
            with service.database.writing() as session:
                session.add(point)
                discards.keep(session, point.folder)
        except IntegrityError:  # Another request has just made the same copy.
            discards.remove_early(service.storage, [point.folder])


def release_starting_points(service: Service) -> None:
    """Call it after deleting runs."""
    is_needed = exists().where(
        RunSource.start_run_id == StartingPoint.run_id, RunSource.start_ref == StartingPoint.ref
    )
    unused = delete(StartingPoint).where(~is_needed).returning(StartingPoint.folder)
    with suppress(IntegrityError):  # One has just found a use. The others go next time.
        delete_with_files(service, lambda session: session.scalars(unused).all())


def source_of(session: Session, network: Network) -> RunSource | None:
    """For a new run."""
    name, start = network.pretrained, network.start_from
    if name is None and start is None:
        return None
    return RunSource(
        model=name,
        model_hash=models.find(session, name).content_hash if name else None,
        start_run_id=start.run if start else None,
        start_ref=start.ref if start else None,
    )


def architecture_of(session: Session, run: Run) -> Architecture | None:
    return session.get_one(Model, run.source.model).architecture if run.source and run.source.model else None


def plan_of(session: Session, run: Run, facts: DataFacts) -> NetworkPlan:
    return plan_network(
        Spec.model_validate(run.spec).network, facts, architecture=architecture_of(session, run)
    )


def first_weights(session: Session, run: Run) -> StartingPoint | Model | None:
    """None for a run that starts from random weights."""
    if (source := run.source) is None:
        return None
    return source.starting_point or session.get_one(Model, source.model)


def require_finished(run: Run) -> None:
    transitions.require_trained(run, "continued")
    if run.status not in FINISHED:
        raise Conflict(
            f"Run {run.id} is {run.status}, so its checkpoints may still change. Let it finish, or cancel it."
        )


def _in_its_run(session: Session, start: StartFrom) -> StartingPoint:
    """Not stored yet, and with the folder of the checkpoint itself."""
    run = find_run(session, start.run)
    require_finished(run)
    assert run.dataset is not None
    checkpoint = find_checkpoint(session, run.id, start.ref)
    if checkpoint.ref == "last" and run.error and run.error.code == "diverged":
        raise Conflict(
            f"Run {run.id} diverged, and its last weights are those that gave NaN or infinity. "
            "Run it again with the fix from its diagnosis."
        )
    return StartingPoint(
        run_id=run.id,
        ref=start.ref,
        step=checkpoint.step,
        content_hash=next(file.sha256 for file in checkpoint.files if file.name == WEIGHTS_FILE),
        folder=checkpoint.folder,
        network=run.spec["network"],
        manifest=datasets.find(session, run.dataset).manifest,
    )


def _copy_weights(service: Service, point: StartingPoint) -> None:
    """From the checkpoint's folder into one of the point's own."""
    original, point.folder = f"{point.folder}/{WEIGHTS_FILE}", f"starting_points/{uuid.uuid4().hex}"
    with scratch_folder(service.settings) as scratch:
        (copy := scratch / "copy").mkdir()
        with (copy / WEIGHTS_FILE).open("wb") as file, suppress(FileNotFoundError):
            file.writelines(service.storage.read(original, 0, service.storage.size(original)))
        if sha256_of(copy / WEIGHTS_FILE) != point.content_hash:
            raise Conflict(
                f"The checkpoint {point.ref} of run {point.run_id} is damaged, or has just been deleted. "
                "Restore it, or run that run again."
            )
        discards.put_provisionally(service.database, service.storage, copy, point.folder)
