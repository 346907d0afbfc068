"""From a script's spec to its rows."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue
from sqlalchemy.orm import Session

from normlab.errors import Forbidden, Invalid, NotFound
from normlab.service import datasets
from normlab.service.context import Service
from normlab.service.store.tables import Code, Run, Script, Tracking
from normlab.service.store.workers import list_workers
from normlab.spec import Document
from normlab.spec.script import PARAMETERS, ScriptPlan, ScriptSpec, plan_script


def plan(service: Service, document: Document) -> ScriptPlan:
    planned = plan_script(document, service.settings)
    script = planned.spec.script
    with service.database.reading() as session:
        offers = {worker.scripts_from for worker in list_workers(session)}
        if service.caller.role != "admin" and "admins" in offers and "members" not in offers:
            raise Forbidden(
                "Only administrators may run scripts here: no worker can run one as a separate user, so a "
                "script could read the service's secrets. An administrator can start a worker that can."
            )
        if session.get(Code, script.code) is None:
            raise Invalid.at("script.code", "is not the hash of stored code; send a zip to POST /code first")
        try:
            if script.dataset:
                datasets.find(session, script.dataset)
        except NotFound as error:
            raise Invalid.at("script.dataset", str(error)) from None
    return planned


def new_runs(session: Session, planned: ScriptPlan) -> list[Run]:
    spec, resources = planned.spec, planned.spec.resources
    dataset = datasets.find(session, spec.script.dataset) if spec.script.dataset else None
    is_alone = len(planned.points) * len(spec.seeds) == 1 and not planned.trials
    runs = []
    for index, point in enumerate(planned.points):
        for seed in spec.seeds:
            run = Run(
                parameters=point,
                seed=seed,
                point=index if planned.trials else None,
                trials_awaited=planned.trials,
                dataset=dataset.name if dataset else None,
                dataset_hash=dataset.content_hash if dataset else "",
                total_steps=0,
                priority=spec.priority,
                wanted_device="cuda" if resources.gpus else "cpu",
                nodes=resources.nodes or 1,
                ranks=max(resources.gpus, 1),
                threads=resources.threads or (None if is_alone or resources.gpus else 1),
                cpu_memory_bytes=resources.memory,
                gpu_host_memory_bytes=resources.memory,
            )
            runs.append(make_script(run, spec, point))
    return runs


def make_script(run: Run, spec: ScriptSpec, values: Mapping[str, JsonValue]) -> Run:
    """It reports as a tracked run does."""
    run.kind, run.script, run.tracking = (
        "script",
        Script(code_hash=spec.script.code),
        Tracking(key=uuid.uuid4().hex),
    )
    give_values(run, spec, values)
    return run


def give_values(run: Run, spec: ScriptSpec, values: Mapping[str, JsonValue]) -> None:
    run.spec = json.loads(spec.of_run(values, run.seed).model_dump_json())


def with_whole_paths(patch: dict[str, Any], run: Run) -> dict[str, Any]:
    """A rerun's patch may name a parameter as its sweep did."""
    names = run.spec["script"]["parameters"]
    return {PARAMETERS + path if path.lower() in names else path: value for path, value in patch.items()}
