"""The route that compares the norms on a dataset."""

from fastapi import APIRouter, Request, Response

from normlab.errors import Conflict, NotFound, TooLarge
from normlab.schema.answers import Experiment
from normlab.service import comparisons
from normlab.service.comparisons import ComparisonRequest
from normlab.web.api.experiments import created
from normlab.web.concurrency import limited
from normlab.web.dependencies import CurrentService, IdempotencyKey
from normlab.web.problems import problems

router = APIRouter(prefix="/datasets", tags=["Experiments"])


@router.post(
    "/{name}/compare",
    status_code=201,
    responses=problems(NotFound, Conflict, TooLarge),
    dependencies=[limited("planning")],
)
def compare_norms(
    name: str,
    service: CurrentService,
    request: Request,
    response: Response,
    question: ComparisonRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Experiment:
    """Queue an experiment that tunes every norm that suits the dataset. Its summary recommends one."""
    experiment_id = comparisons.compare(
        service, name, question or ComparisonRequest(), idempotency_key=idempotency_key
    )
    return created(service, experiment_id, request, response)
