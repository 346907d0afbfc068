"""The part of a run's page that takes a file or one row, and shows what the model predicts."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from sqlalchemy.orm import Session

from normlab.datasets.format import Column, DecimalMark, Kind, Manifest
from normlab.schema import answers
from normlab.service import datasets, predictions
from normlab.service.store.paging import PageRequest
from normlab.service.store.predictions import list_predictions
from normlab.service.store.tables import Prediction, Run
from normlab.web.pages.datasets import OPTION_LABELS

# Nobody types a wider row, or scrolls through more suggestions.
MOST_FIELDS = 60
MOST_SUGGESTIONS = 200
MOST_RECENT = 5


@dataclass(frozen=True)
class RowField:
    column: str
    hint: str
    suggestions: list[str]


@dataclass(frozen=True)
class PredictingView:
    kind: Kind
    lookback: int
    horizon: int
    label: str | None
    fields: list[RowField]
    """Empty where no row can be typed."""
    shown: answers.Prediction | None
    recent: list[answers.Prediction]
    labels: ClassVar = OPTION_LABELS


def predicting_view(session: Session, run: Run, shown_id: int | None) -> PredictingView | None:
    """None for a tracked run, whose network the service does not have."""
    if run.dataset is None:
        return None
    manifest = Manifest.model_validate(datasets.find(session, run.dataset).manifest)
    columns = manifest.columns if manifest.kind == "table" and len(manifest.columns) <= MOST_FIELDS else []
    shown = session.get(Prediction, shown_id) if shown_id is not None else None
    recent, _ = list_predictions(session, run.id, PageRequest(limit=MOST_RECENT))
    return PredictingView(
        kind=manifest.kind,
        lookback=manifest.shape[-1],
        horizon=manifest.horizon,
        label=manifest.label,
        fields=[
            _field(*pair, manifest.reading.decimal)
            for pair in zip(columns, manifest.scaling.mean, strict=False)
        ],
        shown=predictions.describe(session, [shown])[0] if shown and shown.run_id == run.id else None,
        recent=predictions.describe(session, recent),
    )


def _field(column: Column, mean: float, decimal: DecimalMark) -> RowField:
    known = (column.categories or [])[: -1 if column.has_other else None]
    if column.categories is not None:
        hint = ", ".join(known[:3]) + (", …" if column.categories[3:] else "")
    elif column.time:
        hint = "YYYY-MM-DD" if column.time == "date" else "HH:MM"
    else:
        # In the format in which it will be read.
        number = np.format_float_positional(mean, 4, fractional=False, trim="-")
        hint = f"mean {number.replace('.', ',') if decimal == 'comma' else number} {column.unit}".strip()
    return RowField(column.name, hint, known[:MOST_SUGGESTIONS])
