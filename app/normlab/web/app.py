"""Puts the routes, the pages and their guards together."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing

from fastapi import APIRouter, FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import Scope

from normlab.errors import Forbidden, Invalid, Unauthorized, Unavailable
from normlab.service.context import Service
from normlab.service.data_folder import token_of
from normlab.service.scripts import code
from normlab.service.trash import empty
from normlab.version import __version__
from normlab.web.access import AccessControl, check_proxy
from normlab.web.api import (
    checkpoints,
    comparisons,
    datasets,
    events,
    experiments,
    models,
    operations,
    predictions,
    publishing,
    results,
    runs,
    scripts,
    summary,
    team,
    tracking,
    training,
    trash,
    workers,
)
from normlab.web.api.openapi import complete_openapi
from normlab.web.body_limit import BodyLimit
from normlab.web.concurrency import create_limits
from normlab.web.dependencies import ONLY_KNOWN_PARAMETERS
from normlab.web.direct_predictions import DirectPredictions
from normlab.web.grants import ONLY_AS_GRANTED
from normlab.web.pages import mount_pages
from normlab.web.peers import is_from_this_user
from normlab.web.problems import answer_errors_as_problems, problems
from normlab.web.proxy import ForwardedAddress
from normlab.web.watcher import Watcher

PREFIX = "/api/v1"
BODY_LIMITS = {
    f"{PREFIX}/(datasets|models|code)": "max_upload_bytes",
    f"{PREFIX}/(runs|published)/[^/]+/predictions": "max_upload_bytes",
    f"{PREFIX}/published/[^/]+/predict": "max_direct_prediction_bytes",
    f"{PREFIX}/tracking/[^/]+/checkpoints/[^/]+": "max_upload_bytes",
    f"{PREFIX}/tracking/[^/]+/events": "max_events_bytes",
}


def create_app(service: Service, is_owner: Callable[[Scope], bool] = is_from_this_user) -> FastAPI:
    """`is_owner` says whether a connection is that of the user who started the service."""
    check_proxy(service.settings)

    def sweep() -> None:
        empty(service, only_expired=True)
        code.remove_unused(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.reconciler.running(sweep=sweep), closing(app.state.direct_predictions):
            yield

    app = FastAPIOffline(
        title="normlab",
        summary="Compare normalization layers on your data, and diagnose their running statistics.",
        version=__version__,
        lifespan=lifespan,
        dependencies=[ONLY_AS_GRANTED],
        docs_url=None,  # The pages serve it, under their content security policy.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
    )
    app.state.service = service
    app.state.token = token_of(service.settings)
    app.state.concurrency = create_limits()
    app.state.direct_predictions = DirectPredictions(service)
    app.state.watcher = Watcher(service.database)
    app.state.prometheus = operations.create_registry(service.database)

    api = APIRouter(
        prefix=PREFIX,
        dependencies=[ONLY_KNOWN_PARAMETERS],
        responses=problems(Unauthorized, Forbidden, Invalid, Unavailable),
    )
    for module in (
        experiments,
        training,
        comparisons,
        summary,
        runs,
        results,
        checkpoints,
        predictions,
        publishing,
        events,
        tracking,
        scripts,
        datasets,
        models,
        workers,
        team,
        trash,
    ):
        api.include_router(module.router)
    api.include_router(results.curves_router)
    app.include_router(api)
    app.include_router(operations.router)

    answer_errors_as_problems(app)
    mount_pages(app)
    complete_openapi(app, needs_token=service.settings.token is not None)
    app.add_middleware(BodyLimit, limits=service.settings, by_path=BODY_LIMITS)
    app.add_middleware(AccessControl, is_owner=is_owner)
    app.add_middleware(ForwardedAddress)
    app.add_middleware(operations.RequestTimer, registry=app.state.prometheus)
    return app
