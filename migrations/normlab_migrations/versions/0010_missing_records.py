"""What a tracked run lacks, and the keys of all tracked runs, deleted ones included."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("runs", sa.Column("missing", sa.JSON(), nullable=False, server_default="[]"))
    op.create_table(
        "tracking_keys",
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_tracking_keys"),
    )
    op.execute('INSERT INTO tracking_keys ("key") SELECT "key" FROM trackings')
    # `normlab sync` ended these on a guess. Their own end may still be in a spool.
    op.execute(
        "UPDATE trackings SET has_ended = false WHERE run_id IN "
        "(SELECT id FROM runs WHERE error LIKE '%Its process was killed before the run ended.%')"
    )
