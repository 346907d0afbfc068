"""The list of datasets with the upload form, and each dataset's own page."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from normlab.api.dependencies import CurrentService, Reading
from normlab.datasets import catalog
from normlab.datasets.description import Dataset, Preview
from normlab.pages.lists import PAGE_SIZE
from normlab.pages.rendering import render

router = APIRouter(prefix="/datasets")


@dataclass(frozen=True)
class DatasetsPage:
    datasets: list[Dataset]
    next_page_token: str | None


@dataclass(frozen=True)
class DatasetPage:
    dataset: Dataset
    preview: Preview
    is_built_in: bool


@router.get("")
def show_datasets(request: Request, session: Reading, page_token: str | None = None) -> Response:
    page = DatasetsPage(*catalog.list_datasets(session, PAGE_SIZE, after=page_token))
    return render(request, "datasets.html", page)


@router.get("/{name}")
def show_dataset(name: str, request: Request, session: Reading, service: CurrentService) -> Response:
    row = catalog.find(session, name)
    preview = catalog.read_preview(service.storage, row)
    page = DatasetPage(catalog.describe(row), preview, is_built_in=name == catalog.BUILT_IN)
    return render(request, "dataset.html", page)
