"""Routes for experiments."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from normlab.diagnosis import Health
from normlab.errors import Conflict, NotFound, TooLarge
from normlab.records import Status
from normlab.schema.answers import Experiment, ExperimentOverview, Page, Validation
from normlab.service import experiments, tagging, trash
from normlab.service.context import Service
from normlab.service.describe import describe_experiment
from normlab.service.store import experiments as stored
from normlab.service.store.paging import PageRequest
from normlab.spec.script import ScriptPlan
from normlab.web.api.openapi import LABELS_BODY, SPEC_BODY
from normlab.web.concurrency import limited
from normlab.web.dependencies import (
    CurrentService,
    Document,
    IdempotencyKey,
    Limit,
    NewLabels,
    OriginFilter,
    PageToken,
    Reading,
    RowId,
    TagFilter,
)
from normlab.web.problems import problems

router = APIRouter(prefix="/experiments", tags=["Experiments"])

Order = Literal[
    "id", "-id", "name", "-name", "best_val_accuracy", "-best_val_accuracy", "val_rank", "-val_rank"
]


@router.post("", status_code=201, responses=problems(Conflict, TooLarge), openapi_extra=SPEC_BODY)
def submit_experiment(
    document: Document,
    service: CurrentService,
    request: Request,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Experiment:
    """Queue one run for each combination of `sweep` and `seeds`. If any is invalid, none is queued."""
    experiment_id = experiments.submit(service, document, idempotency_key=idempotency_key)
    return created(service, experiment_id, request, response)


@router.post("/validate", responses=problems(TooLarge), openapi_extra=SPEC_BODY)
def validate_experiment(document: Document, service: CurrentService) -> Validation:
    """Check a spec as submitting it would, and queue nothing."""
    plan = experiments.validate(service, document)
    if isinstance(plan, ScriptPlan):
        return Validation(
            spec=plan.spec.model_dump(mode="json"),
            runs=len(plan.points) * len(plan.spec.seeds),
            trials=len(plan.points) * plan.trials,
            layers=[],
            parameter_count=0,
            total_steps=0,
            memory_bytes=plan.spec.resources.memory,
            warnings=plan.warnings,
        )
    first = plan.runs[0]
    return Validation(
        spec=plan.spec.model_dump(mode="json"),
        runs=len(plan.runs),
        trials=sum({run.point: run.trials for run in plan.runs}.values()),
        layers=first.network.describe(),
        parameter_count=first.network.parameter_count,
        total_steps=first.total_steps,
        memory_bytes=plan.memory_bytes,
        warnings=plan.warnings,
    )


@router.get("")
def list_experiments(
    session: Reading,
    origin: OriginFilter,
    search: Annotated[str | None, Query(description="A part of the name, in any letter case.")] = None,
    status: Annotated[list[Status] | None, Query()] = None,
    dataset: str | None = None,
    health: Health | None = None,
    tag: TagFilter = None,
    order_by: Order = "-id",
    limit: Limit = 100,
    page_token: PageToken = None,
) -> Page[ExperimentOverview]:
    page = PageRequest(order_by, limit, page_token)
    items, next_token = stored.list_experiments(
        session,
        page,
        search=search,
        statuses=status or (),
        dataset=dataset,
        health=health,
        tags=tag or (),
        origin=origin,
    )
    return Page(items=items, next_page_token=next_token)


@router.get("/{experiment_id}", responses=problems(NotFound))
def get_experiment(experiment_id: RowId, session: Reading) -> Experiment:
    return describe_experiment(session, stored.find_experiment(session, experiment_id))


@router.patch("/{experiment_id}", responses=problems(NotFound, Conflict), openapi_extra=LABELS_BODY)
def update_experiment(
    experiment_id: RowId, changes: NewLabels, service: CurrentService, session: Reading
) -> Experiment:
    """Change its name, tags or notes. From then on, tracked runs join it under the new name."""
    tagging.label_experiment(service, experiment_id, changes)
    return get_experiment(experiment_id, session)


@router.post("/{experiment_id}/cancel", responses=problems(NotFound, Conflict))
def cancel_experiment(experiment_id: RowId, service: CurrentService, session: Reading) -> Experiment:
    """Cancel whichever of its runs are not finished."""
    experiments.cancel(service, experiment_id)
    return get_experiment(experiment_id, session)


@router.delete(
    "/{experiment_id}",
    status_code=204,
    responses=problems(NotFound, Conflict),
    dependencies=[limited("storing")],
)
def delete_experiment(experiment_id: RowId, service: CurrentService) -> None:
    """Move it to the trash with its runs. Those that are training stop."""
    trash.delete_experiment(service, experiment_id)


def created(service: Service, experiment_id: int, request: Request, response: Response) -> Experiment:
    response.headers["Location"] = request.app.url_path_for("get_experiment", experiment_id=experiment_id)
    with service.database.reading() as session:
        return get_experiment(experiment_id, session)
