"""Each run ranks by a metric of its own. Until now that was always the accuracy."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ACCURACY = (
    '{"name":"accuracy","label":"accuracy","higher_is_better":true,"lowest":0.0,"highest":1.0,"percent":true}'
)


def upgrade() -> None:
    for column in ("val_sort_key", "test_sort_key"):
        op.add_column("runs", sa.Column(column, sa.Double(), nullable=True))
        op.create_index(f"ix_runs_{column}", "runs", [column])
    op.add_column("runs", sa.Column("evaluation", sa.Text(), nullable=True))
    op.execute(
        sa.text(
            "UPDATE runs SET metric = :accuracy, score = val_accuracy,"
            " val_sort_key = -val_accuracy, test_sort_key = -test_accuracy WHERE kind = 'trained'"
        ).bindparams(accuracy=ACCURACY)
    )
