"""Accounts, tokens, the audit log and the trash, as the API takes and returns them."""

from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, computed_field

from normlab.schema.answers import FromRow, Page
from normlab.schema.tags import Name, Request, user_name
from normlab.text import counted, show_bytes

Role = Literal["viewer", "member", "admin"]
"""Each may do all that those before it may."""


TrashKind = Literal["experiment", "run", "dataset", "model"]
TRASH_TIME = timedelta(days=7)


class NewUser(Request):
    name: Annotated[str, AfterValidator(user_name)] = Field(examples=["alice"])
    """Letter case does not count."""
    role: Role = "member"


class UserChanges(Request):
    """What is left out stays as it is."""

    role: Role | None = None
    max_running_jobs: int | None = Field(default=None, ge=0, lt=2**31)
    """The runs and trials that train at once. Null lifts the limit."""
    max_stored_bytes: int | None = Field(default=None, ge=0, lt=2**63)
    """Null lifts the limit."""


class User(FromRow):
    name: str
    role: Role
    created_at: datetime
    max_running_jobs: int | None = None
    max_stored_bytes: int | None = None
    stored_bytes: int | None = None
    """Counted only where there is a limit."""

    @property
    def limits(self) -> str:
        """In words, or empty."""
        jobs, size = self.max_running_jobs, self.max_stored_bytes
        parts = [f"{counted(jobs, 'run')} at a time"] if jobs is not None else []
        parts += (
            [f"{show_bytes(self.stored_bytes or 0)} stored of {show_bytes(size)}"] if size is not None else []
        )
        return "; ".join(parts)


class AddedUser(User):
    token: str
    """Shown only here: the service keeps its hash."""


class NewToken(Request):
    name: Name = "token"
    """What it is for, such as a machine's name."""
    user: str | None = None
    """Whose it is. Only an administrator may name somebody else."""


class Token(FromRow):
    id: int
    user: str = Field(validation_alias="owner")
    name: str
    created_at: datetime


class AddedToken(Token):
    token: str
    """Shown only here: the service keeps its hash."""


class AuditEntry(FromRow):
    id: int
    at: datetime
    user: str
    action: str = Field(examples=["deleted", "cancelled", "published", "granted"])
    subject: str = Field(examples=["run 12"])
    detail: str


class TrashEntry(FromRow):
    id: int
    kind: TrashKind
    key: str
    """Its id or its name, under which it comes back."""
    detail: str
    owner: str
    deleted_by: str
    deleted_at: datetime

    @computed_field  # type: ignore[prop-decorator]
    @property
    def expires_at(self) -> datetime:
        """When it goes for good."""
        return self.deleted_at + TRASH_TIME


TrashPage = Page[TrashEntry]
AuditLog = Page[AuditEntry]
