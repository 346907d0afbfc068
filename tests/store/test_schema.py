import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect, text, update
from sqlalchemy.exc import IntegrityError

from normlab.errors import CannotStart
from normlab.service.store import schema
from normlab.service.store.database import Database
from normlab.service.store.tables import Run, Table
from normlab.settings import Settings
from normlab.web.serve import migrate
from tests.support.programs import free_port
from tests.support.stores import queue_runs


def reflected(engine):
    inspector = inspect(engine)
    return {
        table: {
            "columns": {c["name"]: (str(c["type"]), c["nullable"]) for c in inspector.get_columns(table)},
            "key": inspector.get_pk_constraint(table),
            "checks": sorted(inspector.get_check_constraints(table), key=str),
            "references": sorted(inspector.get_foreign_keys(table), key=str),
            "indexes": {
                each["name"]: (each["column_names"], each["unique"], each.get("column_sorting"))
                for each in inspector.get_indexes(table)
            },
            "unique": inspector.get_unique_constraints(table),
        }
        for table in inspector.get_table_names()
        if table != "alembic_version"
    }


def test_the_migrations_give_exactly_the_declared_schema(store):
    engine = store.database.engine
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []

    # Alembic does not compare check constraints or primary keys.
    migrated = reflected(engine)
    Table.metadata.drop_all(engine)
    Table.metadata.create_all(engine)
    assert migrated == reflected(engine)


@pytest.mark.parametrize("start", [schema.upgrade, schema.require_current])
def test_a_database_newer_than_the_code_is_refused(store, start):
    with store.database.writing() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(CannotStart, match=r"newer normlab \(schema 9999.*Upgrade normlab"):
        start(store.database)


def test_a_worker_does_not_migrate(tmp_path):
    with pytest.raises(CannotStart, match="normlab migrate"):
        schema.require_current(Database.from_settings(Settings(data_dir=tmp_path)))


@pytest.mark.parametrize(
    "values", [{"status": "running"}, {"status": "failed"}, {"status": "lost"}, {"stop_request": "cancel"}]
)
def test_the_database_itself_refuses_an_impossible_run(store, values):
    queue_runs(store)
    with pytest.raises(IntegrityError), store.database.writing() as session:
        session.execute(update(Run).values(**values))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/normlab", "Cannot use the database: connection failed"),
        ("mysql://me:hunter2@127.0.0.1/normlab", "must look like postgresql://"),
        ("me:hunter2", "must look like postgresql://"),
    ],
)
def test_an_unusable_database_is_one_line_without_its_password(tmp_path, url, cause):
    with pytest.raises(CannotStart, match=cause) as refusal:
        migrate(Settings(data_dir=tmp_path, database_url=url.format(port=free_port())))
    assert "hunter2" not in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("password", ["hunter2/x", "x@hunter2", "hunter2#x", "hunter2?x"])
@pytest.mark.parametrize("setting", ["database_url", "broker_url"])
def test_a_password_that_would_be_taken_for_an_address_is_refused_unseen(setting, password):
    with pytest.raises(ValueError, match="percent-encode") as refusal:
        Settings(**{setting: f"scheme://:{password}@127.0.0.1/0"})
    assert "hunter2" not in str(refusal.value)


def test_upgrading_keeps_a_runs_rows_and_never_gives_out_a_deleted_runs_id(tmp_path):
    database = Database.from_settings(Settings(data_dir=tmp_path))
    with database.writing_engine.begin() as connection:
        command.upgrade(schema.alembic_config(connection), "0001")
        for statement in (
            "INSERT INTO datasets VALUES ('d', '', '{}', '{}', '', 0)",
            "INSERT INTO experiments (id, name, spec, warnings, created_at) VALUES (1, 'Э', '{}', '[]', 0)",
            "INSERT INTO runs (id, experiment_id, dataset, dataset_hash, seed, total_steps, created_at,"
            " status, priority, wanted_device, ranks, attempt, crashes_in_a_row, step, parameters, spec)"
            " VALUES (3, 1, 'd', '', 0, 1, 0, 'queued', 0, 'auto', 1, 0, 0, 0, '{}', '{}')",
            "INSERT INTO log_lines VALUES (1, 3, 0, 'kept')",
            "UPDATE sqlite_sequence SET seq = 7 WHERE name = 'runs'",
        ):
            connection.execute(text(statement))

    schema.upgrade(database)

    with database.writing() as session:
        assert session.scalar(text("SELECT message FROM log_lines")) == "kept"
        assert session.scalar(text("SELECT caseless_name FROM experiments")) == "э"
        assert session.scalars(text("SELECT seq FROM sqlite_sequence WHERE name = 'runs'")).all() == [7]
        assert "AUTOINCREMENT" in session.scalar(text("SELECT sql FROM sqlite_schema WHERE name = 'runs'"))
        session.execute(text("DELETE FROM runs"))
        assert session.scalar(text("SELECT count(*) FROM log_lines")) == 0
