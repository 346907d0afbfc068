"""The route that trains the default model for a dataset."""

from fastapi import APIRouter, Request, Response

from normlab.errors import Conflict, NotFound, TooLarge
from normlab.schema.answers import Experiment
from normlab.service import training
from normlab.service.training import TrainingRequest
from normlab.web.api.experiments import created
from normlab.web.concurrency import limited
from normlab.web.dependencies import CurrentService, IdempotencyKey
from normlab.web.problems import problems

router = APIRouter(prefix="/datasets", tags=["Experiments"])


@router.post(
    "/{name}/train",
    status_code=201,
    responses=problems(NotFound, Conflict, TooLarge),
    dependencies=[limited("planning")],
)
def train_default(
    name: str,
    service: CurrentService,
    request: Request,
    response: Response,
    wanted: TrainingRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Experiment:
    """Queue a run of the default model for this kind of data."""
    experiment_id = training.train(
        service, name, wanted or TrainingRequest(), idempotency_key=idempotency_key
    )
    return created(service, experiment_id, request, response)
