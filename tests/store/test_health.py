"""A run's stored health follows today's rules."""

import json

from alembic import command
from sqlalchemy import text

from normlab.service import experiments
from normlab.service.store import schema
from normlab.service.store.tables import Experiment


def test_it_is_recomputed_from_measurements_of_each_old_version(store):
    experiment_id = experiments.submit(
        store, {"dataset": "digits", "network": {"preset": "mlp"}, "seeds": [1, 2, 3]}
    )
    first = {
        "format_version": 1,
        "accuracy": {"running": 0.9},
        "adapted_accuracy": None,
        "train_accuracy": None,
    }
    second = {"format_version": 2, "divergence": {"step": 5}}
    with store.database.writing_engine.begin() as connection:
        update = text("UPDATE runs SET health = 'warning', measurements = :stored WHERE seed = :seed")
        connection.execute(
            update, [{"seed": 1, "stored": json.dumps(first)}, {"seed": 2, "stored": json.dumps(second)}]
        )
        config = schema.alembic_config(connection)
        command.stamp(config, "0012")
        command.upgrade(config, "0013")
        command.stamp(config, "head")

    with store.database.reading() as session:
        runs = session.get_one(Experiment, experiment_id).runs
        assert [run.health for run in runs] == ["healthy", "error", None]
