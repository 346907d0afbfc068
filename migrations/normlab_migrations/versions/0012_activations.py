"""What flows through each layer during training, what that showed, and a count of rewritten points."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("runs", sa.Column("instabilities", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("rewrites", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_table(
        "activation_readings",
        sa.Column("run_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name="fk_activation_readings_run_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "step", name="pk_activation_readings"),
    )
