"""The names, tags and notes that people give to runs and experiments."""

import re
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints

from normlab.records import Record

MAX_NAME_LENGTH = 200
MAX_TAGS = 50
ADMIN = "admin"
"""Whoever has the service's own token, or started it without one."""

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def one_line(text: str) -> str:
    if _CONTROL_CHARACTER.search(text):
        raise ValueError("must be one line of text, without control characters")
    return text


def user_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@+-]{0,99}", name, re.ASCII):
        raise ValueError("must be up to 100 ASCII letters, digits and _ . @ + -, and start with a letter")
    return name.lower()


def _without_commas(tag: str) -> str:
    if "," in tag:
        raise ValueError("a tag cannot have a comma, which separates tags")
    return tag


def _line(min_length: int, max_length: int) -> StringConstraints:
    return StringConstraints(strip_whitespace=True, min_length=min_length, max_length=max_length)


Name = Annotated[str, _line(1, MAX_NAME_LENGTH), AfterValidator(one_line)]
Tag = Annotated[str, _line(1, 100), AfterValidator(one_line), AfterValidator(_without_commas)]
Tags = Annotated[list[Tag], Field(max_length=MAX_TAGS)]
Notes = Annotated[str, Field(max_length=10_000)]


class Request(Record):
    """A body that users write, in which a misspelt field must not pass unnoticed."""

    model_config = ConfigDict(extra="forbid")


class LabelChanges(Request):
    """What is left out stays as it is."""

    name: Annotated[str, _line(0, MAX_NAME_LENGTH), AfterValidator(one_line)] | None = None
    """Empty text takes a run's name away."""
    notes: Notes | None = None
    tags: Tags | None = None
    """In place of all that it has."""
    add_tags: Tags = Field(default_factory=list)
    remove_tags: Tags = Field(default_factory=list)
    priority: int | None = Field(default=None, gt=-(2**31), lt=2**31)
    """Of the runs that have not finished, and of the trials that they wait for."""
