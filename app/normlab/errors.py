"""Errors that a user can act on. The API answers with them as problem+json."""

import errno
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, Field

__all__ = [
    "Conflict",
    "Deleted",
    "Fault",
    "Forbidden",
    "Invalid",
    "NormlabError",
    "NotFound",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
]

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MOST_FAULTS = 20
LONGEST_PLACE = 300


class Fault(BaseModel, frozen=True):
    place: str = Field(description="A dotted path into the request.", examples=["network.layers.3"])
    message: str = Field(description="What is wrong, and what to do about it.")

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class NormlabError(Exception):
    status: ClassVar[int] = 500
    title: ClassVar[str] = "Internal error"


class Unauthorized(NormlabError):
    status = 401
    title = "Token required"


class Forbidden(NormlabError):
    status = 403
    title = "Forbidden"


class NotFound(NormlabError):
    status = 404
    title = "Not found"


class Deleted(NotFound):
    status = 410
    title = "Deleted"


class Conflict(NormlabError):
    status = 409
    title = "Conflict"


class TooLarge(NormlabError):
    status = 413
    title = "Too large"


class Invalid(NormlabError):
    status = 422
    title = "Invalid request"

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__("; ".join(map(str, faults)))
        self.faults = list(faults)

    @classmethod
    def at(cls, place: str, message: str) -> "Invalid":
        return cls([Fault(place=place, message=message)])

    @classmethod
    def from_validation(cls, errors: Sequence[Mapping[str, Any]], *, skip: int = 0) -> "Invalid":
        """From pydantic's errors, without the first `skip` parts of their places."""
        return cls(
            [
                Fault(
                    place=".".join(map(str, each["loc"][skip:]))[:LONGEST_PLACE],
                    message=each["msg"].removeprefix("Value error, ").replace("Input should", "It must", 1),
                )
                for each in errors[:MOST_FAULTS]
            ]
        )


class Unavailable(NormlabError):
    status = 503
    title = "Unavailable"


class CannotStart(NormlabError):
    """A process cannot begin its work as it is configured."""
