"""Connections and transactions, alike on SQLite and PostgreSQL."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url
from sqlalchemy.orm import ORMExecuteState, Session, sessionmaker, with_loader_criteria

from normlab.errors import CannotStart
from normlab.service.store.reserve import Reserve
from normlab.service.store.tables import Trashable
from normlab.settings import Settings

T = TypeVar("T")

# What a restart, a lost connection, a held lock or a full disk raises: the same work may succeed later.
OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
LONGEST_IDLE_LOG_BYTES = 8 * 2**20


class Database:
    def __init__(self, url: URL) -> None:
        self.engine = _open_sqlite(url) if url.get_backend_name() == "sqlite" else _open_postgresql(url)
        self.reserve = Reserve(Path(f"{url.database}-reserve")) if self.engine.name == "sqlite" else None
        self.writing_engine = self.engine.execution_options(writes=True)
        # A reader's queries see one moment, as they do on SQLite, whatever is deleted between them.
        snapshot: dict[str, Any] = (
            {} if self.engine.name == "sqlite" else {"isolation_level": "REPEATABLE READ"}
        )
        self._readers = sessionmaker(self.engine.execution_options(**snapshot), expire_on_commit=False)
        self._writers = sessionmaker(self.writing_engine, expire_on_commit=False)
        for sessions in (self._readers, self._writers):
            event.listen(sessions, "do_orm_execute", _leave_out_trash)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        if settings.database_url is None:
            settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
            return cls(URL.create("sqlite", database=str(settings.data_dir / "normlab.sqlite")))
        try:
            url = make_url(settings.database_url.get_secret_value())
        except (exc.ArgumentError, ValueError):
            url = None
        if url is None or url.get_backend_name() not in ("postgresql", "postgres", "sqlite"):
            raise CannotStart("NORMLAB_DATABASE_URL must look like postgresql://user:password@host/name.")
        return cls(url)

    def reading(self) -> Session:
        return self._readers()

    def writing(self) -> AbstractContextManager[Session]:
        """A transaction that commits when its block ends."""
        return self._writers.begin()

    def write_even_if_full(self, change: Callable[[Session], T]) -> T:
        """A transaction that a user needs in order to free a full disk. `change` may be called again."""

        def transact() -> T:
            with self.writing() as session:
                return change(session)

        return self.reserve.spend_on(transact) if self.reserve else transact()

    def close(self) -> None:
        self.engine.dispose()


@contextmanager
def including_trash(session: Session) -> Iterator[Session]:
    session.info["sees_trash"] = True
    try:
        yield session
    finally:
        del session.info["sees_trash"]


_NOT_IN_TRASH = with_loader_criteria(Trashable, lambda table: table.trash_id.is_(None), include_aliases=True)


def _leave_out_trash(state: ORMExecuteState) -> None:
    """Here, so that no query can forget it. A relationship is loaded as its row was."""
    is_a_query = state.is_select and not state.is_column_load and not state.is_relationship_load
    if is_a_query and "sees_trash" not in state.session.info:
        state.statement = state.statement.options(_NOT_IN_TRASH)


def describe_outage(error: Exception) -> str:
    """The driver's own first line, without the statement and its values."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _open_sqlite(url: URL) -> Engine:
    # The driver's own transactions begin too late and lose updates, so they are turned off.
    engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None}, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Some builds overwrite whatever is deleted, and a deletion then needs as much space as it frees.
        for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON", "secure_delete=FAST"):
            connection.execute(f"PRAGMA {pragma}")
        # The log would otherwise keep the size of the largest transaction.
        connection.execute(f"PRAGMA journal_size_limit={LONGEST_IDLE_LOG_BYTES}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A reader that turns into a writer fails at once on a held lock; BEGIN IMMEDIATE waits for it.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _open_postgresql(url: URL) -> Engine:
    """Nothing outlives a transaction on a connection, so a pooler such as PgBouncer may stand in between."""
    defaults = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "5")}
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**defaults, **url.query}),
            pool_pre_ping=True,
            max_overflow=20,
            connect_args={"prepare_threshold": None},
        )
    except ModuleNotFoundError:
        raise CannotStart("PostgreSQL needs its driver: install normlab with the `postgres` extra.") from None

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A worker frozen inside a transaction would otherwise keep its run locked for good.
        if connection.get_execution_options().get("writes"):
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")

    return engine
