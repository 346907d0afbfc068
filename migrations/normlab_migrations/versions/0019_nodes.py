"""Runs that span several workers."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.add_column("workers", sa.Column("node_group", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("nodes", sa.BigInteger(), nullable=False, server_default="1"))
    spans = sa.text("nodes > 1")
    op.create_index("ix_runs_spanning", "runs", ["status"], sqlite_where=spans, postgresql_where=spans)
    op.create_table(
        "seats",
        sa.Column("run_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *(
            sa.Column(name, sa.BigInteger(), nullable=False)
            for name in ("attempt", "store_port", "probe_port")
        ),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("worker", "address")),
        *(sa.Column(name, sa.Boolean(), nullable=False) for name in ("on_gpu", "is_ready", "is_leaving")),
        *(sa.Column(name, sa.Text(), nullable=True) for name in ("trouble", "error_code")),
        *(sa.Column(name, sa.Double(), nullable=True) for name in ("lease_expires_at", "waiting_share")),
        sa.Column("rank", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_seats_run_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "attempt", "worker", name="pk_seats"),
    )
    op.create_index("ix_seats_lease_expires_at", "seats", ["lease_expires_at"])
