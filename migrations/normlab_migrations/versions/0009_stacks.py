"""Which runs can train as one stack, and how many did."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("runs", sa.Column("stack_key", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("stack_size", sa.BigInteger(), nullable=False, server_default="1"))
