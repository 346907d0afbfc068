"""A tracked run's score: the best value of the series that it names, or of the one that looks right."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from sqlalchemy.orm import Session

from normlab.events import Diagnosed, Progress, TrackedEvent
from normlab.metrics import ACCURACY, Metric
from normlab.service.store import metrics
from normlab.service.store.tables import Run, Tracking

VALIDATION = {"val", "valid", "validation", "eval", "dev"}
ACCURACIES = {"accuracy", "acc", "acc1", "top1"}
HIGHER_IS_BETTER = {"auc", "auroc", "f1", "iou", "miou", "dice", "map", "r2", "psnr", "ssim", "bleu"}
LOWER_IS_BETTER = {"loss", "error", "err", "mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl"} | {
    "wer",
    "cer",
    "fid",
}


def update_score(session: Session, run: Run, tracking: Tracking, events: Sequence[TrackedEvent]) -> None:
    logged = {name for event in events if isinstance(event, Progress) for name in event.series}
    name = tracking.rank_by or default_series(tracking.series)
    if name in logged:
        _score_by_series(session, run, name, tracking.higher_is_better)
    elif name is None and tracking.diagnosis and any(isinstance(event, Diagnosed) for event in events):
        _score_by_accuracy(run, tracking.diagnosis.accuracy.running)

    tested = _shortest(each for each in tracking.series if "test" in _words(each) and _is_accuracy(each))
    if tested in logged:
        last = float(metrics.read_values(session, run.id, tested)[-1])
        run.test_accuracy = last if 0 <= last <= 1 else None
    if run.metric:
        run.rank_by(run.metric, run.score)


def default_series(names: Iterable[str]) -> str | None:
    """A validation accuracy, else another validation score, else a validation loss. Never the test split."""
    validation = [name for name in names if _words(name) & VALIDATION]
    return (
        _shortest(filter(_is_accuracy, validation))
        or _shortest(name for name in validation if _words(name) & HIGHER_IS_BETTER and _rises(name))
        or _shortest(name for name in validation if not _rises(name))
    )


def _score_by_series(session: Session, run: Run, name: str, higher_is_better: bool | None) -> None:
    rises = _rises(name) if higher_is_better is None else higher_is_better
    values = metrics.read_values(session, run.id, name)
    values = values[np.isfinite(values)]
    best = float(values.max() if rises else values.min()) if len(values) else None
    if rises and _is_accuracy(name) and _words(name) & VALIDATION and best is not None and 0 <= best <= 1:
        _score_by_accuracy(run, best)
    else:
        run.metric = Metric(name=name, label=name, higher_is_better=rises)
        run.score, run.val_accuracy = best, None


def _score_by_accuracy(run: Run, accuracy: float | None) -> None:
    if accuracy is not None and math.isfinite(accuracy):
        run.metric, run.score, run.val_accuracy = ACCURACY, accuracy, accuracy


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def _rises(name: str) -> bool:
    return not _words(name) & LOWER_IS_BETTER


def _is_accuracy(name: str) -> bool:
    return bool(_words(name) & ACCURACIES) and _rises(name)


def _shortest(names: Iterable[str]) -> str | None:
    """So that "val/accuracy" wins over "val/accuracy_top5"."""
    return min(names, key=lambda name: (len(name), name), default=None)
