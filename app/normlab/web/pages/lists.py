"""The lists of experiments and of runs. Their filters, order and position are all in the address."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.diagnosis import Health
from normlab.records import Status
from normlab.schema.answers import ExperimentOverview
from normlab.service.store.experiments import ExperimentFilter, count_experiments, list_experiments
from normlab.service.store.paging import Origin, PageRequest
from normlab.service.store.runs import RunFilter, count_by_status, count_runs, list_runs, list_tags
from normlab.service.store.tables import Dataset, Run, User
from normlab.web.api.experiments import Order as ExperimentOrder
from normlab.web.api.runs import Order as RunOrder
from normlab.web.api.trash import list_trash
from normlab.web.dependencies import ONLY_KNOWN_PARAMETERS, Reading
from normlab.web.pages.rendering import render

router = APIRouter(dependencies=[ONLY_KNOWN_PARAMETERS])

PAGE_SIZE = 50


class Filters(BaseModel):
    status: Status | None = None
    health: Health | None = None
    dataset: str | None = None
    tag: str | None = None
    owner: str | None = None
    since: datetime | None = None
    before: datetime | None = None
    page_token: str | None = None
    """The tokens of all pages up to this one, with dots between them, since a token only leads forward."""

    @property
    def trail(self) -> list[str]:
        return self.page_token.split(".") if self.page_token else []

    def page(self, order_by: str) -> PageRequest:
        return PageRequest(order_by, PAGE_SIZE, self.trail[-1] if self.trail else None)

    @property
    def origin(self) -> Origin:
        return Origin(self.owner, self.since, self.before)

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
    rows_before: int
    total: int
    """Of those that match the filters."""
    previous_page_token: str | None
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
    wanted = ExperimentFilter(
        search=filters.search.strip(),
        statuses=filters.statuses,
        dataset=filters.dataset,
        health=filters.health,
        tags=filters.tags,
        origin=filters.origin,
    )
    rows, next_token = list_experiments(session, filters.page(filters.order_by), **wanted)
    page = _list_page(session, filters, rows, next_token, count_experiments(session, **wanted))
    return render(request, "experiments.html", page)


@router.get("/runs")
def show_runs(request: Request, session: Reading, filters: Annotated[RunFilters, Query()]) -> Response:
    return render(request, "runs.html", run_list(session, filters))


@router.get("/trash")
def show_trash(request: Request, session: Reading, page_token: str | None = None) -> Response:
    return render(request, "trash.html", list_trash(session, None, PAGE_SIZE, page_token))


def run_list(session: Session, filters: RunFilters, experiment_id: int | None = None) -> ListPage:
    wanted = RunFilter(
        experiment_id=experiment_id,
        statuses=filters.statuses,
        dataset=filters.dataset,
        health=filters.health,
        tags=filters.tags,
        origin=filters.origin,
    )
    rows, next_token = list_runs(session, filters.page(filters.order_by), **wanted)
    return _list_page(session, filters, rows, next_token, count_runs(session, **wanted))


def _list_page(
    session: Session,
    filters: Filters,
    rows: list[ExperimentOverview] | list[Run],
    next_token: str | None,
    total: int,
) -> ListPage:
    return ListPage(
        rows=rows,
        rows_before=len(filters.trail) * PAGE_SIZE,
        total=total,
        previous_page_token=".".join(filters.trail[:-1]) or None,
        next_page_token=next_token and ".".join([*filters.trail, next_token]),
        filters=filters,
        choices=_choices(session),
        run_counts=count_by_status(session),
    )


def _choices(session: Session) -> dict[str, list[str]]:
    people = list(session.scalars(select(User.name).order_by(User.name)))
    return {
        "status": list(get_args(Status)),
        "health": list(get_args(Health)),
        "dataset": list(session.scalars(select(Dataset.name).order_by(Dataset.name))),
        "tag": list_tags(session),
        "owner": people if len(people) > 1 else [],
    }
