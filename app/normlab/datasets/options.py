"""What an upload may say about its file. Only an ambiguous file needs more than `label`."""

import io
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from normlab.datasets.format import DateOrder, DecimalMark, Delimiter, Fit
from normlab.errors import Invalid
from normlab.spec.training import TaskName

FORECAST_OPTIONS = ("horizon", "lookback", "season", "shares")


class ReadingOptions(BaseModel):
    """How a file is written. New data for a model may give these too, if it differs from the upload."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    missing: list[str] = []
    """Tables: further spellings of a missing value, such as -999."""
    encoding: str | None = None
    """Text and text tables: the character encoding, such as cp1252 or utf-16, if it is not UTF-8."""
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
    """Arrays: whether images are N×C×H×W or N×H×W×C, and signals N×C×L or N×L×C."""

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
    """Tables: the column to predict, by name or by position (1 is the first, -1 the last). Folders of
    images: the level that has the classes, if several could."""
    task: TaskName | None = None
    """Whether the label is a class or a quantity. Default: as its name and values suggest. `text` learns the
    next character, and `forecast` the label's next values."""
    kind: Literal["table", "image", "signal"] | None = None
    """What a sample is, where an array or a table could hold signals. Default: as the data suggests."""
    horizon: int | None = Field(default=None, ge=1, le=100_000)
    """Forecasts: how many steps ahead to predict."""
    lookback: int | None = Field(default=None, ge=1, le=100_000)
    """Forecasts: how many steps the model sees. Default: three horizons, or two seasons if that is more."""
    season: int | None = Field(default=None, ge=1)
    """Forecasts: the steps after which values repeat. Default: those of a day, a week or a year."""
    shares: str | None = None
    """Text and forecasts: the proportions of train, val and test, such as 80/10/10."""
    ignore: list[str] = []
    """Tables: columns to leave out."""
    keep: list[str] = []
    """Tables: columns to take as they are, though they look like identifiers or copies of the label, or hold
    a number that looks like a code for no value."""
    categorical: list[str] = []
    """Tables: columns whose cells are categories just as written, even if they look like numbers or dates."""
    split: Literal["random", "group", "time"] | None = None
    """Tables: how rows are held out. Default: by group if a column identifies who or what repeats, by time if
    the rows are in the order of a date, and else at random."""
    group: str | None = None
    """Tables: the column, such as a patient's id, whose rows stay in one split. It is no input. Forecasts:
    the column that names each series, or several with commas between them."""
    time: str | None = None
    """Tables: the column of dates or numbers whose latest rows are held out."""
    image_size: int | None = Field(default=None, ge=1, le=1024)
    """Image files: the side of the square to store. Default: their own shape, at most 256 pixels long."""
    fit: Fit = "pad"
    """Image files of another shape: pad them with black, crop their middle, or stretch them."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Picks the rows of the splits that the data does not give."""

    @field_validator("shares")
    @classmethod
    def _are_three_numbers(cls, shares: str | None) -> str | None:
        if shares:
            _proportions(shares)
        return shares

    @property
    def proportions(self) -> list[float] | None:
        return _proportions(self.shares) if self.shares else None


def _proportions(shares: str) -> list[float]:
    parts = re.split(r"\s*[/,:]\s*|\s+", shares.replace("%", "").strip())
    numbers = [float(part) for part in parts if re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}", part)]
    if not len(parts) == len(numbers) == 3 or not numbers[0]:
        raise ValueError("Give three numbers, for train, val and test, such as 80/10/10.")
    return [number / sum(numbers) for number in numbers]


def revised_options(earlier: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lists grow, and a change drops the earlier options that it contradicts."""
    changes = {name: value for name, value in changes.items() if value not in (None, [], ())}
    options = dict(earlier)
    is_forecast = changes.get("task", earlier.get("task")) == "forecast"
    if not is_forecast:
        options = {name: value for name, value in options.items() if name not in FORECAST_OPTIONS}
    for related in () if is_forecast else ({"split", "group", "time"}, {"label", "task"}):
        if related & changes.keys() - {"task"}:
            options = {name: value for name, value in options.items() if name not in related}
    for name, value in changes.items():
        if name in ("missing", "ignore", "keep", "categorical"):
            value = [*options.get(name, []), *([value] if isinstance(value, str) else value)]
        options[name] = value
    for name, opposite in (("keep", "ignore"), ("ignore", "keep")):
        if name in changes and opposite in earlier and opposite not in changes:
            options[opposite] = [column for column in earlier[opposite] if column not in options[name]]
    return options
