"""Whose turn it is, each person's limits, and the priority that counts across people."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    for limit in ("max_running_jobs", "max_stored_bytes"):
        op.add_column("users", sa.Column(limit, sa.BigInteger(), nullable=True))
    for table, column in (("users", "last_turn"), ("runs", "admin_priority"), ("datasets", "size")):
        op.add_column(table, sa.Column(column, sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("UPDATE runs SET admin_priority = priority WHERE priority != 0 AND owner = 'admin'")
    op.drop_index("ix_runs_queue")
    order = ["status", "owner", sa.text("admin_priority DESC"), sa.text("priority DESC"), "id"]
    op.create_index("ix_runs_queue", "runs", order)  # type: ignore[arg-type]
