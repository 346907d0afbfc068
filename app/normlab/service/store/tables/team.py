"""People, how they get in, and what they have done."""

from datetime import datetime

from sqlalchemy import ForeignKey, Text
from sqlalchemy.orm import Mapped, mapped_column

from normlab.schema.team import Role
from normlab.service.store.columns import Id, now
from normlab.service.store.tables.base import NEVER_REUSE_IDS, Table


class User(Table):
    """Everyone who may own something: the built-in administrator too, and those who have been removed."""

    __tablename__ = "users"

    name: Mapped[str] = mapped_column(primary_key=True)
    role: Mapped[Role | None] = mapped_column(Text)  # None once the account is removed.
    created_at: Mapped[datetime] = mapped_column(default=now())
    max_running_jobs: Mapped[int | None]
    max_stored_bytes: Mapped[int | None]
    # Rises past everybody else's whenever a run of theirs is claimed.
    last_turn: Mapped[int] = mapped_column(default=0, server_default="0")


class Token(Table):
    __tablename__ = "tokens"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(Id, primary_key=True)
    owner: Mapped[str] = mapped_column(ForeignKey("users.name"), index=True)
    name: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=now())


class Login(Table):
    __tablename__ = "logins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    expires_at: Mapped[datetime]
    # None for one that was begun with the service's own token.
    token_id: Mapped[int | None] = mapped_column(ForeignKey("tokens.id", ondelete="CASCADE"))


class AuditEntry(Table):
    __tablename__ = "audit_log"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(Id, primary_key=True)
    at: Mapped[datetime] = mapped_column(default=now())
    user: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str]
    detail: Mapped[str]
