"""What the API says about a dataset."""

from datetime import datetime

from pydantic import Field

from normlab.datasets.format import Description, Manifest

PREVIEW_FILE = "preview.json"


class Dataset(Manifest):
    """What was understood of an upload."""

    name: str
    created_at: datetime


class Sample(Description):
    label: str
    cells: list[float | str | None] | None = None
    """For a table: a number, a category or null for each of the dataset's `columns`."""
    image: str | None = Field(default=None, examples=["data:image/png;base64,iVBORw0KGgo…"])
    """For images: a small PNG, as a data URL."""


class Preview(Description):
    items: list[Sample]
    """A few samples of the train split, taken from each class in turn."""
