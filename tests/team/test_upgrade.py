from contextlib import closing

import pytest
from alembic import command
from sqlalchemy import select, text

from normlab.service import accounts
from normlab.service.caller import Caller
from normlab.service.context import Service
from normlab.service.store import schema
from normlab.service.store.tables import Dataset, Experiment, Run
from normlab.settings import Settings
from tests.queue.test_claims import drain

RUN = (
    "INSERT INTO runs (id, experiment_id, dataset, dataset_hash, seed, total_steps, created_at, status,"
    " priority, wanted_device, ranks, attempt, crashes_in_a_row, step, parameters, spec)"
    " VALUES ({0}, 1, 'd', '', 0, 1, 0, 'queued', {0}, 'auto', 1, 0, 0, 0, '{{}}', '{{}}')"
)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_what_was_stored_before_accounts_is_the_administrators_and_keeps_its_order(
    request, tmp_path, database
):
    url = request.getfixturevalue("postgres").create_database() if database == "postgresql" else None
    service = Service.open(Settings(data_dir=tmp_path, database_url=url))
    with closing(service.database):
        with service.database.writing_engine.begin() as connection:
            command.upgrade(schema.alembic_config(connection), "0013")
            for statement in (
                "INSERT INTO datasets VALUES ('d', '', '{}', '{}', '', 0, false)",
                "INSERT INTO experiments (id, name, spec, warnings, created_at) "
                "VALUES (1, '', '{}', '[]', 0)",
                "INSERT INTO logins VALUES ('digest', 1e11)",
                RUN.format(1),
                RUN.format(2),
            ):
                connection.execute(text(statement))

        schema.upgrade(service.database)

        with service.database.reading() as session:
            assert [session.scalar(select(table.owner)) for table in (Dataset, Experiment, Run)] == [
                "admin"
            ] * 3
            assert session.get_one(Run, 2).admin_priority == 2
        assert accounts.caller_with_login(service, "digest") == Caller(login="digest")
        assert drain(service) == [2, 1]
