"""Logins that can end, folders that await removal, damaged files, caseless names, sparse confusion."""

import json
import re

import sqlalchemy as sa
from alembic import op

from normlab.text import caseless

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "logins",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_logins"),
    )
    op.create_table(
        "discards",
        sa.Column("folder", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("folder", name="pk_discards"),
    )
    for table in ("datasets", "models"):
        op.add_column(table, sa.Column("damaged", sa.Boolean(), nullable=False, server_default=sa.false()))
    for table, column in (
        ("runs", "revision"),
        ("runs", "cpu_memory_bytes"),
        ("runs", "gpu_host_memory_bytes"),
        ("workers", "memory_bytes"),
    ):
        op.add_column(table, sa.Column(column, sa.BigInteger(), nullable=False, server_default="0"))
    _add_caseless_names()
    _drop_zeros_from_confusion_matrices()


def _add_caseless_names() -> None:
    text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.add_column("experiments", sa.Column("caseless_name", text, nullable=False, server_default=""))
    connection, fill = op.get_bind(), sa.text("UPDATE experiments SET caseless_name = :name WHERE id = :id")
    for row_id, name in connection.execute(sa.text("SELECT id, name FROM experiments")).all():
        connection.execute(fill, {"id": row_id, "name": caseless(name)})


def _drop_zeros_from_confusion_matrices() -> None:
    """Run by run and row by row, since one matrix may have hundreds of millions of counts."""
    connection = op.get_bind()
    for run_id in connection.scalars(sa.text("SELECT id FROM runs WHERE confusion_matrix IS NOT NULL")).all():
        dense = connection.scalar(sa.text("SELECT confusion_matrix FROM runs WHERE id = :id"), {"id": run_id})
        counts_at = dense.rindex(',"counts":')
        cells = [
            (true, predicted, count)
            for true, row in enumerate(re.compile(r"\[[0-9,]+\]").finditer(dense, counts_at))
            for predicted, count in enumerate(json.loads(row[0]))
            if count
        ]
        sparse = json.dumps(json.loads(dense[:counts_at] + "}") | {"cells": cells})
        connection.execute(
            sa.text("UPDATE runs SET confusion_matrix = :sparse WHERE id = :id"),
            {"id": run_id, "sparse": sparse},
        )
