"""When an interrupted run went on, and a quick way from a run to its reruns."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("interruptions", sa.Column("resumed_at", sa.Double(), nullable=True))
    op.create_index("ix_experiments_origin_run_id", "experiments", ["origin_run_id"])
