"""What an upload may say about its file. Only an ambiguous file needs more than `label`."""

import io
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from normlab.datasets.format import TaskName


class DatasetOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    label: str | None = None
    """Tables: the column to predict, by name or by position (1 is the first, -1 the last)."""
    task: TaskName | None = None
    """Whether the label is a class or a quantity. Default: classes, unless it has too many values."""
    ignore: list[str] = []
    """Tables: columns to leave out."""
    categorical: list[str] = []
    """Tables: columns whose cells are categories just as written, even if they look like numbers."""
    missing: list[str] = []
    """Tables: further spellings of a missing value, such as -999."""
    encoding: str | None = None
    """Text tables: the character encoding, such as cp1252 or utf-16, if it is not UTF-8."""
    delimiter: Literal["comma", "semicolon", "tab", "pipe", "space"] | None = None
    """Text tables: what separates the cells."""
    decimal: Literal["point", "comma"] | None = None
    """Text tables: the decimal mark."""
    header: bool | None = None
    """Text tables: whether the first row holds the columns' names."""
    channels: Literal["first", "last"] | None = None
    """Arrays: whether images are N×C×H×W or N×H×W×C."""
    image_size: int | None = Field(default=None, ge=1, le=1024)
    """Image folders: the side of the square that every image is resized to."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Picks the rows of the splits that the data does not give."""

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is not a text encoding. Try cp1252 or utf-16.") from None
        return encoding
