"""Pretrained models, and runs that start from one or from a checkpoint."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "models",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("content_hash", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("has_trained_statistics", sa.Boolean(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("architecture", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_models"),
    )
    op.create_table(
        "starting_points",
        sa.Column("run_id", sa.BigInteger(), nullable=False),
        sa.Column("ref", sa.Text(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("content_hash", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("network", sa.JSON(), nullable=False),
        sa.Column("manifest", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "ref", name="pk_starting_points"),
    )
    op.create_table(
        "run_sources",
        sa.Column("run_id", ID, nullable=False),
        sa.Column("model", sa.Text(), nullable=True),
        sa.Column("model_hash", sa.Text(), nullable=True),
        sa.Column("start_run_id", sa.BigInteger(), nullable=True),
        sa.Column("start_ref", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_run_sources_run_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["model"], ["models.name"], name="fk_run_sources_model"),
        sa.ForeignKeyConstraint(
            ["start_run_id", "start_ref"],
            ["starting_points.run_id", "starting_points.ref"],
            name="fk_run_sources_start_run_id",
        ),
        sa.PrimaryKeyConstraint("run_id", name="pk_run_sources"),
    )
    for column in ("model", "start_run_id"):
        op.create_index(f"ix_run_sources_{column}", "run_sources", [column])
