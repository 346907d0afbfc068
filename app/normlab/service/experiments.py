"""What users do to experiments: plan, submit, run again, continue and cancel."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import ValidationError
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, defer

from normlab.datasets.format import Manifest
from normlab.errors import Conflict, Fault, Invalid, NotFound
from normlab.records import FINISHED
from normlab.schema.tags import ADMIN, LabelChanges
from normlab.service import datasets, quotas, sources
from normlab.service.context import Service
from normlab.service.queue import transitions
from normlab.service.queue.claims import threads_for
from normlab.service.scripts import runs as scripts
from normlab.service.store.checkpoints import tidy_up_after
from normlab.service.store.runs import find_run
from normlab.service.store.tables import Experiment, Owned, Run
from normlab.spec import DataFacts, ExperimentPlan, RunPlan, Spec, apply_patch, plan_experiment
from normlab.spec.document import clean_document
from normlab.spec.script import ScriptPlan, ScriptSpec, is_script
from normlab.spec.short_names import shorten
from normlab.spec.stacking import stack_key
from normlab.text import printable


def data_facts(session: Session, dataset: str) -> DataFacts:
    return Manifest.model_validate(datasets.find(session, dataset).manifest).facts()


def validate(service: Service, document: dict[str, Any]) -> ExperimentPlan | ScriptPlan:
    if not is_script(document):
        return plan(service, document)
    planned = scripts.plan(service, document)
    _labels_in(planned.spec)
    return planned


def plan(service: Service, document: dict[str, Any]) -> ExperimentPlan:
    if is_script(document):
        raise Invalid.at("script", "has no network to show; `normlab run` sends it together with its folder")

    @cache
    def find_dataset(name: str) -> DataFacts:
        with service.database.reading() as session:
            return data_facts(session, name)

    planned = plan_experiment(document, find_dataset, service.settings, sources.stored_weights(service))
    _labels_in(planned.spec)
    runs = [replace(run, spec=sources.with_named_start(service, run.spec)) for run in planned.runs]
    return replace(planned, runs=runs)


def submit(
    service: Service,
    document: dict[str, Any],
    *,
    idempotency_key: str | None = None,
    origin_run_id: int | None = None,
    warnings: Sequence[Fault] = (),
) -> int:
    """Queue every run of a spec, or none, and return the experiment's id."""
    planned = validate(service, document)
    quotas.require_room(service)
    if isinstance(planned, ExperimentPlan):
        sources.keep_starting_points(service, (run.spec for run in planned.runs))
    experiment = Experiment(
        name=planned.spec.name or _default_name(planned.spec),
        kind="script" if isinstance(planned, ScriptPlan) else "trained",
        tags=sorted(set(_labels_in(planned.spec).tags or ())),
        notes=planned.spec.notes,
        spec=_as_document(planned.spec),
        warnings=[warning.model_dump() for warning in (*warnings, *planned.warnings)],
        document=clean_document(document, service.settings)
        if planned.spec.tune or planned.spec.sweep
        else None,
        origin_run_id=origin_run_id,
        idempotency_key=service.caller.own_key(idempotency_key),
        owner=service.caller.name,
    )
    try:
        with service.database.writing() as session:
            experiment.runs = _new_runs(session, planned)
            for run in experiment.runs:
                run.owner = experiment.owner
                run.admin_priority = run.priority if service.caller.role == "admin" else 0
            session.add(experiment)
    except IntegrityError:
        return _submitted_earlier(service, experiment)
    service.reconciler.nudge()
    return experiment.id


def rerun(service: Service, run_id: int, patch: dict[str, Any], *, idempotency_key: str | None = None) -> int:
    with service.database.reading() as session:
        run = find_run(session, run_id)
    transitions.require_on_workers(run, "run again")
    if run.kind == "script":
        patch = scripts.with_whole_paths(patch, run)
    document = apply_patch(run.spec, {"name": f"rerun of run {run_id}"} | patch)
    return submit(service, document, idempotency_key=idempotency_key, origin_run_id=run_id)


def continue_run(
    service: Service, run_id: int, ref: object, patch: dict[str, Any], *, idempotency_key: str | None = None
) -> int:
    with service.database.reading() as session:
        run = find_run(session, run_id)
    sources.require_finished(run)
    start = {"name": f"run {run_id} continued", "network.start_from": {"run": run_id, "ref": ref}}
    return submit(service, apply_patch(run.spec, start | patch), idempotency_key=idempotency_key)


def cancel(service: Service, experiment_id: int) -> None:
    """Cancel whichever of its runs are not finished."""
    with service.database.writing() as session:
        unfinished = [
            run for run in lock_own_runs(service, session, experiment_id) if run.status not in FINISHED
        ]
        if not unfinished:
            raise Conflict(f"Experiment {experiment_id} cannot be cancelled: all of its runs are finished.")
        transitions.cancel_all(session, unfinished)
        service.caller.audit(session, "cancelled", *audited(unfinished[0].experiment))
    tidy_up_after(service.database, service.storage, unfinished)


def whose(row: Owned) -> str:
    """One person on a laptop is not told."""
    return "" if row.owner == ADMIN else f", of {row.owner}"


def audited(row: Run | Experiment) -> tuple[str, str]:
    """As the audit log names it, with enough to know it by once it is gone."""
    kind, name = (
        ("run", row.name or row.experiment.name) if isinstance(row, Run) else ("experiment", row.name)
    )
    return f"{kind} {row.id}", name + whose(row) + (f", tagged {', '.join(row.tags)}" if row.tags else "")


def lock_own_runs(service: Service, session: Session, experiment_id: int) -> list[Run]:
    """Runs in order of id, and before their experiment: any other order deadlocks with a worker's writes."""
    query = select(Run).filter_by(experiment_id=experiment_id).order_by(Run.id).with_for_update()
    query = query.options(defer(Run.spec))
    if not (runs := list(session.scalars(query))):
        raise NotFound(f"There is no experiment {experiment_id}.")
    service.caller.require_own(runs[0], f"Experiment {experiment_id}")
    # Whoever held the locks before may have added trials, which only a new query sees.
    return list(session.scalars(query)) if any(run.trials_awaited for run in runs) else runs


def _default_name(spec: Spec | ScriptSpec) -> str:
    return spec.dataset if isinstance(spec, Spec) else shorten(printable(" ".join(spec.script.command)))


def _new_runs(session: Session, planned: ExperimentPlan | ScriptPlan) -> list[Run]:
    if isinstance(planned, ScriptPlan):
        return scripts.new_runs(session, planned)
    names = {run.spec.dataset for run in planned.runs}
    hashes = {name: datasets.find(session, name).content_hash for name in names}
    return [_new_run(session, run, hashes[run.spec.dataset]) for run in planned.runs]


def _new_run(session: Session, planned: RunPlan, dataset_hash: str) -> Run:
    spec = planned.spec
    run = Run(
        parameters=planned.parameters,
        seed=planned.seed,
        point=planned.point if planned.trials else None,
        trials_awaited=planned.trials,
        dataset=spec.dataset,
        dataset_hash=dataset_hash,
        source=sources.source_of(session, spec.network),
        metric=planned.metric,
        priority=spec.priority,
        wanted_device=spec.resources.device,
        nodes=spec.resources.nodes,
        ranks=spec.resources.ranks,
    )
    follow_plan(run, planned)
    return run


def follow_plan(run: Run, planned: RunPlan) -> None:
    """Set all that tuned values can change. The run keeps its own seed."""
    spec = planned.spec
    samples_per_rank = -(-spec.training.batch_size // spec.resources.world_size)
    run.spec, run.total_steps = _as_document(spec) | {"seeds": [run.seed]}, planned.total_steps
    run.threads = threads_for(spec.resources.threads, planned.network.multiply_adds * samples_per_rank)
    run.cpu_memory_bytes, run.gpu_host_memory_bytes = planned.memory.on_cpu, planned.memory.beside_gpus
    run.stack_key = stack_key(planned)


def _labels_in(spec: Spec | ScriptSpec) -> LabelChanges:
    try:
        return LabelChanges(tags=spec.tags, notes=spec.notes)
    except ValidationError as error:
        raise Invalid.from_validation(error.errors()) from None


def _as_document(spec: Spec | ScriptSpec) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(spec.model_dump_json())
    return document


def _submitted_earlier(service: Service, refused: Experiment) -> int:
    same_key = select(Experiment).filter_by(idempotency_key=refused.idempotency_key)
    with service.database.reading() as session:
        earlier = session.scalar(same_key) if refused.idempotency_key is not None else None
    if earlier is None:
        raise Conflict(
            "Its dataset, model or checkpoint was deleted while this experiment was being submitted."
        )
    # As models, since a spec that an older version stored lacks the newer fields.
    shape = ScriptSpec if earlier.kind == "script" else Spec
    if earlier.kind != refused.kind or shape.model_validate(earlier.spec) != shape.model_validate(
        refused.spec
    ):
        message = f"This key was used for experiment {earlier.id}, whose spec differs. Send a new key."
        raise Invalid.at("Idempotency-Key", message)
    return earlier.id
