"""The dashboard. Each page is a typed context and a template; changes go through the REST API."""

from fastapi import APIRouter, FastAPI

from normlab.web.pages import (
    account,
    api_docs,
    assets,
    compare,
    datasets,
    experiment,
    lists,
    login,
    models,
    new_experiment,
    run,
    workers,
)
from normlab.web.pages.errors import show_errors_as_pages


def mount_pages(app: FastAPI) -> None:
    """Call it once the API's error handlers are in place."""
    pages = APIRouter(include_in_schema=False)
    # /experiments/new has to come before /experiments/{id}.
    for module in (
        lists,
        new_experiment,
        experiment,
        run,
        compare,
        datasets,
        models,
        workers,
        login,
        account,
        api_docs,
        assets,
    ):
        pages.include_router(module.router)
    app.include_router(pages)
    app.mount("/static", assets.RevalidatedFiles(directory=assets.STATIC))
    show_errors_as_pages(app)
