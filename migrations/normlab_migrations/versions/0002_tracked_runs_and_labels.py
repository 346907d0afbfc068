"""Runs that users train themselves; names, tags and notes."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _widen_runs()
    op.add_column("experiments", sa.Column("kind", sa.Text(), nullable=False, server_default="trained"))
    op.add_column("experiments", sa.Column("notes", sa.Text(), nullable=False, server_default=""))
    is_tracked = sa.text("kind = 'tracked'")
    op.create_index(
        "ix_experiments_tracked_name",
        "experiments",
        ["name"],
        unique=True,
        sqlite_where=is_tracked,
        postgresql_where=is_tracked,
    )
    for owner in ("run", "experiment"):
        table, owner_id = f"{owner}_tags", f"{owner}_id"
        op.create_table(
            table,
            sa.Column(owner_id, ID, nullable=False),
            sa.Column("tag", sa.Text(), nullable=False),
            sa.ForeignKeyConstraint(
                [owner_id], [f"{owner}s.id"], name=f"fk_{table}_{owner_id}", ondelete="CASCADE"
            ),
            sa.PrimaryKeyConstraint(owner_id, "tag", name=f"pk_{table}"),
        )
        op.create_index(f"ix_{table}_tag", table, ["tag"])
    op.create_table(
        "trackings",
        sa.Column("run_id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("has_ended", sa.Boolean(), nullable=False),
        sa.Column("rank_by", sa.Text(), nullable=True),
        sa.Column("higher_is_better", sa.Boolean(), nullable=True),
        sa.Column("series", sa.JSON(), nullable=False),
        sa.Column("findings", sa.Text(), nullable=False),
        sa.Column("diagnosis", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_trackings_run_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", name="pk_trackings"),
        sa.UniqueConstraint("key", name="uq_trackings_key"),
    )


def _widen_runs() -> None:
    """SQLite drops a NOT NULL by copying the table, which forgets an index order and the last id."""
    connection = op.get_bind()
    is_sqlite = connection.dialect.name == "sqlite"
    last_id = (
        connection.scalar(sa.text("SELECT seq FROM sqlite_sequence WHERE name = 'runs'"))
        if is_sqlite
        else None
    )

    op.drop_index("ix_runs_queue", "runs")
    with op.batch_alter_table("runs", table_kwargs={"sqlite_autoincrement": True}) as runs:
        runs.alter_column("dataset", existing_type=sa.Text(), nullable=True)
        for column in (
            sa.Column("kind", sa.Text(), nullable=False, server_default="trained"),
            sa.Column("name", sa.Text(), nullable=True),
            sa.Column("score", sa.Double(), nullable=True),
            sa.Column("metric", sa.Text(), nullable=True),
            sa.Column("notes", sa.Text(), nullable=False, server_default=""),
        ):
            # SQLite reads a row from its start, so they go before the long values.
            runs.add_column(column, insert_before="results" if is_sqlite else None)
    op.create_index("ix_runs_queue", "runs", ["status", sa.literal_column("priority DESC"), "id"])

    if last_id is not None:
        op.execute("DELETE FROM sqlite_sequence WHERE name = 'runs'")
        op.execute(sa.text("INSERT INTO sqlite_sequence VALUES ('runs', :last)").bindparams(last=last_id))
