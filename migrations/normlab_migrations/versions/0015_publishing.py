"""Published models with their versions, and jobs that export a checkpoint to ONNX."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
JOB_CHECKS = {
    "status": "status IN ('queued', 'running', 'paused', 'succeeded', 'failed', 'cancelled')",
    "leased_while_running": "(status = 'running') = (lease_expires_at IS NOT NULL)",
    "stopped_while_running": "status = 'running' OR stop_request IS NULL",
    "failed_with_cause": "(status = 'failed') = (error IS NOT NULL)",
}


def upgrade() -> None:
    op.create_table(
        "publications",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("run_id", ID, nullable=True),
        sa.Column("ref", sa.Text(), nullable=False),
        sa.Column("is_current", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False, server_default="admin"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_publications_run_id"),
        sa.PrimaryKeyConstraint("name", "version", name="pk_publications"),
    )
    current = sa.text("is_current")
    op.create_index("ix_publications_run_id", "publications", ["run_id"])
    op.create_index(
        "ix_publications_current",
        "publications",
        ["name"],
        unique=True,
        sqlite_where=current,
        postgresql_where=current,
    )
    op.create_table(
        "exports",
        *(sa.Column(name, ID, nullable=False) for name in ("id", "run_id")),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("ref", "status")),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in ("attempt", "crashes_in_a_row")),
        *(sa.Column(name, sa.Text()) for name in ("worker", "stop_request", "error")),
        *(sa.Column(name, sa.Double()) for name in ("lease_expires_at", "started_at", "finished_at")),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False, server_default="admin"),
        *(sa.CheckConstraint(check, name=op.f(f"ck_exports_{name}")) for name, check in JOB_CHECKS.items()),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_exports_run_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_exports"),
        sa.UniqueConstraint("run_id", "ref", name="uq_exports_run_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_exports_run_id", "exports", ["run_id"])
