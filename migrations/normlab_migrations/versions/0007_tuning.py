"""Trials, the runs that wait for them, and what a run's score owes to the luck of the samples."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("document", sa.JSON(), nullable=True))
    op.add_column("runs", sa.Column("trials_awaited", sa.BigInteger(), server_default="0", nullable=False))
    for column in ("point", "trial", "round_start"):
        op.add_column("runs", sa.Column(column, sa.BigInteger(), nullable=True))
    op.add_column("runs", sa.Column("tuned", sa.JSON(), nullable=True))
    for column in ("trial_result", "jackknife"):
        op.add_column("runs", sa.Column(column, sa.Text(), nullable=True))
    op.create_index("ix_runs_trial", "runs", ["experiment_id", "point", "trial"], unique=True)
