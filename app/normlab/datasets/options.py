"""What an upload may say about its file. Only an ambiguous file needs more than `label`."""

import io
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from normlab.datasets.format import DateOrder, DecimalMark, Delimiter, Fit, TaskName
from normlab.errors import Invalid


class ReadingOptions(BaseModel):
    """How a file is written. New data for a model may give these too, if it differs from the upload."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    missing: list[str] = []
    """Tables: further spellings of a missing value, such as -999."""
    encoding: str | None = None
    """Text tables: the character encoding, such as cp1252 or utf-16, if it is not UTF-8."""
    delimiter: Delimiter | None = None
    """Text tables: what separates the cells."""
    decimal: DecimalMark | None = None
    """Text tables: the decimal mark."""
    date_order: DateOrder | None = None
    """Tables: whether 01/02/2024 has the day or the month first."""
    header: bool | None = None
    """Text tables and workbooks: whether the first row holds the columns' names."""
    sheet: str | None = None
    """Workbooks: the sheet to read, by name or by position from 1. Default: the first with data."""
    channels: Literal["first", "last"] | None = None
    """Arrays: whether images are N×C×H×W or N×H×W×C."""

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is not a text encoding. Try cp1252 or utf-16.") from None
        return encoding


Options = TypeVar("Options", bound=BaseModel)


def checked_options(given: Mapping[str, Any], shape: type[Options]) -> Options:
    """From a form, or from a caller's keyword arguments. None means the default."""
    try:
        return shape(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise Invalid.from_validation(error.errors()) from None


class DatasetOptions(ReadingOptions):
    label: str | None = None
    """Tables: the column to predict, by name or by position (1 is the first, -1 the last)."""
    task: TaskName | None = None
    """Whether the label is a class or a quantity. Default: as its name and values suggest."""
    ignore: list[str] = []
    """Tables: columns to leave out."""
    keep: list[str] = []
    """Tables: columns to take as they are, though they look like identifiers or copies of the label, or hold
    a number that looks like a code for no value."""
    categorical: list[str] = []
    """Tables: columns whose cells are categories just as written, even if they look like numbers or dates."""
    image_size: int | None = Field(default=None, ge=1, le=1024)
    """Image files: the side of the square that every image is resized to."""
    fit: Fit = "stretch"
    """Image files of another shape than that: stretch them, crop their middle, or pad them with black."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Picks the rows of the splits that the data does not give."""
