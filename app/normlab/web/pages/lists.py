"""The lists of experiments and of runs. Their filters, order and position are all in the address."""

from dataclasses import dataclass
from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.answers import ExperimentOverview
from normlab.diagnosis import Health
from normlab.records import Status
from normlab.service.store.experiments import list_experiments
from normlab.service.store.paging import PageRequest
from normlab.service.store.runs import count_by_status, list_runs, list_tags
from normlab.service.store.tables import Dataset, Run
from normlab.web.api.experiments import Order as ExperimentOrder
from normlab.web.api.runs import Order as RunOrder
from normlab.web.dependencies import ONLY_KNOWN_PARAMETERS, Reading
from normlab.web.pages.rendering import render

router = APIRouter(dependencies=[ONLY_KNOWN_PARAMETERS])

PAGE_SIZE = 50


class Filters(BaseModel):
    status: Status | None = None
    health: Health | None = None
    dataset: str | None = None
    tag: str | None = None
    page_token: str | None = None

    @property
    def statuses(self) -> list[Status]:
        return [self.status] if self.status else []

    @property
    def tags(self) -> list[str]:
        return [self.tag] if self.tag else []


class ExperimentFilters(Filters):
    search: str = ""
    order_by: ExperimentOrder = "-id"


class RunFilters(Filters):
    order_by: RunOrder = "-id"


@dataclass(frozen=True)
class ListPage:
    rows: list[ExperimentOverview] | list[Run]
    next_page_token: str | None
    filters: Filters
    choices: dict[str, list[str]]
    """What each filter can be set to."""
    run_counts: dict[Status, int]
    """Over the whole service."""


@router.get("/")
def show_experiments(
    request: Request, session: Reading, filters: Annotated[ExperimentFilters, Query()]
) -> Response:
    rows, next_token = list_experiments(
        session,
        PageRequest(filters.order_by, PAGE_SIZE, filters.page_token),
        search=filters.search.strip(),
        statuses=filters.statuses,
        dataset=filters.dataset,
        health=filters.health,
        tags=filters.tags,
    )
    page = ListPage(rows, next_token, filters, _choices(session), count_by_status(session))
    return render(request, "experiments.html", page)


@router.get("/runs")
def show_runs(request: Request, session: Reading, filters: Annotated[RunFilters, Query()]) -> Response:
    return render(request, "runs.html", run_list(session, filters))


def run_list(session: Session, filters: RunFilters, experiment_id: int | None = None) -> ListPage:
    rows, next_token = list_runs(
        session,
        PageRequest(filters.order_by, PAGE_SIZE, filters.page_token),
        experiment_id=experiment_id,
        statuses=filters.statuses,
        dataset=filters.dataset,
        health=filters.health,
        tags=filters.tags,
    )
    return ListPage(rows, next_token, filters, _choices(session), count_by_status(session))


def _choices(session: Session) -> dict[str, list[str]]:
    return {
        "status": list(get_args(Status)),
        "health": list(get_args(Health)),
        "dataset": list(session.scalars(select(Dataset.name).order_by(Dataset.name))),
        "tag": list_tags(session),
    }
