"""The list of datasets with the upload form, and each dataset's own page."""

from dataclasses import dataclass
from typing import ClassVar

from fastapi import APIRouter, Request, Response

from normlab.datasets.description import Dataset, Preview
from normlab.service import datasets
from normlab.service.integrity import BUILT_IN, Damaged
from normlab.web.dependencies import CurrentService, Reading
from normlab.web.pages.lists import PAGE_SIZE
from normlab.web.pages.rendering import render

router = APIRouter(prefix="/datasets")


OPTION_LABELS = {
    "label": "Label column",
    "task": "Task",
    "kind": "Kind of sample",
    "horizon": "Horizon",
    "lookback": "Lookback",
    "season": "Season",
    "shares": "Shares of the splits",
    "sheet": "Sheet",
    "ignore": "Columns to leave out",
    "keep": "Columns to keep as they are",
    "split": "Split",
    "group": "Group column",
    "time": "Time column",
    "categorical": "Columns of categories",
    "missing": "Spellings of a missing value",
    "encoding": "Encoding",
    "delimiter": "Delimiter",
    "decimal": "Decimal mark",
    "date_order": "Order in dates",
    "header": "First row has names",
    "channels": "Channels of arrays",
    "image_size": "Image size",
    "fit": "Images of another shape",
    "seed": "Seed of the splits",
}


@dataclass(frozen=True)
class DatasetsPage:
    datasets: list[Dataset]
    next_page_token: str | None
    like: Dataset | None
    """The one whose options the form starts with."""
    labels: ClassVar = OPTION_LABELS


@dataclass(frozen=True)
class DatasetPage:
    dataset: Dataset
    preview: Preview
    is_built_in: bool
    damage: Damaged | None
    labels: ClassVar = OPTION_LABELS


@router.get("")
def show_datasets(
    request: Request, session: Reading, page_token: str | None = None, like: str | None = None
) -> Response:
    original = datasets.describe(datasets.find(session, like)) if like else None
    page = DatasetsPage(*datasets.list_datasets(session, PAGE_SIZE, after=page_token), original)
    return render(request, "datasets.html", page)


@router.get("/{name}")
def show_dataset(name: str, request: Request, session: Reading, service: CurrentService) -> Response:
    row = datasets.find(session, name)
    try:
        preview = datasets.read_preview(service, row)
        damage = Damaged(row, "its files failed their latest check") if row.damaged else None
    except Damaged as error:
        preview, damage = Preview(items=[]), error
    page = DatasetPage(datasets.describe(row), preview, name == BUILT_IN, damage)
    return render(request, "dataset.html", page)
