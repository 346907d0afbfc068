"""The trash, and which runs were deleted from an experiment."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.create_table(
        "trash",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("kind", "key", "detail", "deleted_by")),
        sa.Column("deleted_at", sa.Double(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False, server_default="admin"),
        sa.PrimaryKeyConstraint("id", name="pk_trash"),
        sqlite_autoincrement=True,
    )
    for table in ("datasets", "models", "experiments", "runs"):
        op.add_column(table, sa.Column("trash_id", sa.BigInteger(), nullable=True))
    op.add_column("experiments", sa.Column("deleted_runs", sa.JSON(), nullable=False, server_default="[]"))
    tracked = sa.text("kind = 'tracked' AND trash_id IS NULL")
    op.drop_index("ix_experiments_tracked_name")
    op.create_index(
        "ix_experiments_tracked_name",
        "experiments",
        ["name", "owner"],
        unique=True,
        sqlite_where=tracked,
        postgresql_where=tracked,
    )
