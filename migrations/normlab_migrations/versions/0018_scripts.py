"""Users' own scripts: their code, their outputs, and which workers run them."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("workers", sa.Column("scripts_from", sa.Text(), nullable=False, server_default="nobody"))
    op.create_table(
        "code",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("hash", "folder")),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("sent_at", sa.Double(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False, server_default="admin"),
        sa.PrimaryKeyConstraint("hash", name="pk_code"),
    )
    op.create_table(
        "scripts",
        sa.Column("run_id", ID, nullable=False),
        sa.Column("code_hash", sa.Text(), nullable=False),
        sa.Column("token_digest", sa.Text(), nullable=True),
        sa.Column("token_attempt", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_scripts_run_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["code_hash"], ["code.hash"], name="fk_scripts_code_hash"),
        sa.PrimaryKeyConstraint("run_id", name="pk_scripts"),
        sa.UniqueConstraint("token_digest", name="uq_scripts_token_digest"),
    )
    op.create_index("ix_scripts_code_hash", "scripts", ["code_hash"])
    op.create_table(
        "outputs",
        sa.Column("run_id", ID, nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("name", "sha256", "folder")),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_outputs_run_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "name", name="pk_outputs"),
    )
