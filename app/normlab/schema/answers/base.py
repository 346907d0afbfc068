"""What all answers share."""

from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from normlab.errors import Fault
from normlab.frames import Row
from normlab.records import Record

Item = TypeVar("Item")


class Page(Record, Generic[Item]):
    items: list[Item]
    next_page_token: str | None = None
    """Pass it as `page_token` for the next page. Null on the last one."""


class FromRow(Record):
    model_config = ConfigDict(from_attributes=True, validate_by_name=True)


def fields_of(answer: BaseModel, *names: str) -> Row:
    return {name: getattr(answer, name) for name in names}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Fault] = Field(default=[], description="For a 422: each fault, with its place.")
