"""The rules of the diagnosis have changed, and a trained run's health is stored for filtering."""

import sqlalchemy as sa
from alembic import op

from normlab.diagnosis.measurements import Measurements
from normlab.diagnosis.rules.causes import health_of

revision = "0013"
down_revision = "0012"

runs = sa.table("runs", sa.column("id"), sa.column("kind"), sa.column("measurements"), sa.column("health"))


def upgrade() -> None:
    connection = op.get_bind()
    measured = sa.select(runs.c.id).where(runs.c.kind == "trained", runs.c.measurements.is_not(None))
    for run_id in connection.scalars(measured).all():  # One at a time: each may take megabytes.
        stored = connection.execute(sa.select(runs.c.measurements).where(runs.c.id == run_id)).scalar_one()
        health = health_of(Measurements.model_validate_json(stored))
        connection.execute(runs.update().where(runs.c.id == run_id).values(health=health))
