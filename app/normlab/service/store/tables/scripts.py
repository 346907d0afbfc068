"""The code that scripts run from, and the files that they leave."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from normlab.records import StoredFile
from normlab.service.store.columns import now
from normlab.service.store.tables.base import Owned, Table, run_key


class Code(Owned):
    """A zip of a user's folder. Its owner is whoever sent it first."""

    __tablename__ = "code"

    hash: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int]
    folder: Mapped[str]
    sent_at: Mapped[datetime] = mapped_column(default=now())

    @property
    def file(self) -> StoredFile:
        return StoredFile(name="code.zip", size=self.size, sha256=self.hash)


class Script(Table):
    """What only a script's run has."""

    __tablename__ = "scripts"

    run_id: Mapped[int] = run_key(primary_key=True)
    code_hash: Mapped[str] = mapped_column(ForeignKey("code.hash"), index=True)
    # The token holds while the attempt that got it does.
    token_digest: Mapped[str | None] = mapped_column(unique=True)
    token_attempt: Mapped[int | None]


class Output(Table):
    """A file of a script's output folder. Each has a folder of its own in storage."""

    __tablename__ = "outputs"

    run_id: Mapped[int] = run_key(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int]
    sha256: Mapped[str]
    folder: Mapped[str]

    @property
    def file(self) -> StoredFile:
        return StoredFile(name="output", size=self.size, sha256=self.sha256)
