"""Keeps the database's schema and this version of the code in step."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select

from normlab.errors import CannotStart
from normlab.service.store.database import Database

MIGRATION_LOCK = 0x6E6F726D


def upgrade(database: Database) -> None:
    with (
        database.writing_engine.connect() as connection,
        _keeping_dependent_rows(connection),
        connection.begin(),
    ):
        if connection.dialect.name == "postgresql":
            connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
        if not _is_current(connection):
            command.upgrade(alembic_config(connection), "head")


@contextmanager
def _keeping_dependent_rows(connection: Connection) -> Iterator[None]:
    """SQLite alters a table by copying it and dropping the old one, which must not cascade."""
    if connection.dialect.name != "sqlite":
        yield
        return
    # On the driver's own cursor, because the pragma does nothing inside a transaction.
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute("PRAGMA foreign_keys=OFF")
        try:
            yield
        finally:
            cursor.execute("PRAGMA foreign_keys=ON")


def require_current(database: Database) -> None:
    with database.engine.connect() as connection:
        if not _is_current(connection):
            raise CannotStart("The database is empty or older than this normlab. Run `normlab migrate`.")


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "normlab_migrations:")
    return config


def _is_current(connection: Connection) -> bool:
    scripts = ScriptDirectory.from_config(alembic_config(connection))
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision is not None and revision not in {script.revision for script in scripts.walk_revisions()}:
        raise CannotStart(
            f"The database was written by a newer normlab (schema {revision}; this one knows up to "
            f"{scripts.get_current_head()}). Upgrade normlab, or restore a backup from before that version."
        )
    return revision == scripts.get_current_head()
