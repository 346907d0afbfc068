"""What the API says about a dataset."""

from datetime import datetime

from pydantic import Field, JsonValue

from normlab.datasets.format import Contents, Description

PREVIEW_FILE = "preview.json"


class Dataset(Contents):
    name: str
    options: dict[str, JsonValue]
    """Those that the upload gave, such as `missing` and `seed`."""
    keeps_upload: bool = False
    """Whether its file is stored too, so that it can be read again with other options. A table's is."""
    upload_sha256: str | None = None
    """Of the file as it was uploaded."""
    owner: str = "admin"
    created_at: datetime
    damaged: bool = False
    """Its stored files failed their latest check. Uploading the same data under this name repairs them."""


class Sample(Description):
    label: str
    cells: list[float | str | None] | None = None
    """For a table: a number, a category, a date or null for each of the dataset's `columns`."""
    image: str | None = Field(default=None, examples=["data:image/png;base64,iVBORw0KGgo…"])
    """For images: a small PNG, as a data URL. For signals and series: a drawing, as that of an SVG."""
    text: str | None = None
    """For text: a passage."""


class Preview(Description):
    items: list[Sample]
    """A few samples of the train split, taken from each class in turn, or from low targets to high."""
