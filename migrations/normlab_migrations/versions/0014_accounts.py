"""Accounts, tokens, the audit log, a run's provenance, and an owner for everything: the administrator."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    users = op.create_table(
        "users",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_users"),
    )
    op.bulk_insert(users, [{"name": "admin", "role": "admin", "created_at": time.time()}])
    op.create_table(
        "tokens",
        sa.Column("id", ID, nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("owner", "name", "digest")),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["owner"], ["users.name"], name="fk_tokens_owner"),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("digest", name="uq_tokens_digest"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_tokens_owner", "tokens", ["owner"])
    with op.batch_alter_table("logins") as logins:
        logins.add_column(sa.Column("token_id", ID, nullable=True))
        logins.create_foreign_key("fk_logins_token_id", "tokens", ["token_id"], ["id"], ondelete="CASCADE")
    op.create_table(
        "audit_log",
        sa.Column("id", ID, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("user", "action", "subject", "detail")),
        sa.PrimaryKeyConstraint("id", name="pk_audit_log"),
        sqlite_autoincrement=True,
    )
    for table in ("datasets", "models", "experiments", "runs", "predictions"):
        op.add_column(table, sa.Column("owner", sa.Text(), nullable=False, server_default="admin"))
    op.add_column("runs", sa.Column("provenance", sa.Text(), nullable=True))
    tracked = sa.text("kind = 'tracked'")
    op.drop_index("ix_experiments_tracked_name")
    op.create_index(
        "ix_experiments_tracked_name",
        "experiments",
        ["name", "owner"],
        unique=True,
        sqlite_where=tracked,
        postgresql_where=tracked,
    )
