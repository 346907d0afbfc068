"""A tracked run's score: the best value of the series that it names, or of the one that looks right."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.comparison import Ranking
from normlab.schema.events import Diagnosed, Progress, TrackedEvent
from normlab.scores.metrics import ACCURACY, Metric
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
    name = ranking_series(tracking)
    if name in logged:
        values = metrics.read_values(session, run.id, name)
        run.metric, run.score = best_of(name, values, tracking.higher_is_better)
        run.val_accuracy = run.score if run.metric == ACCURACY else None
    elif name is None and tracking.diagnosis and any(isinstance(event, Diagnosed) for event in events):
        scores = tracking.diagnosis.scores
        _score_by_accuracy(run, scores.running if scores.metric == ACCURACY else None)

    tested = _shortest(each for each in tracking.series if "test" in _words(each) and _is_accuracy(each))
    if tested in logged:
        last = float(_as_fractions(metrics.read_values(session, run.id, tested))[-1])
        run.test_accuracy = last if 0 <= last <= 1 else None
    if run.metric:
        run.rank_by(run.metric, run.score)


def ranking_series(tracking: Tracking) -> str | None:
    return tracking.rank_by or default_series(tracking.series)


def shared_ranking(session: Session, runs: Sequence[Run]) -> Ranking:
    """By the runs' own scores or, where those measure different things, by a series that all have logged."""
    scored = [run for run in runs if run.score is not None]
    if len({run.metric for run in scored}) < 2:
        return Ranking.of(runs)
    query = select(Tracking.run_id, Tracking.series, Tracking.rank_by, Tracking.higher_is_better)
    rows = {
        row.run_id: row for row in session.execute(query.where(Tracking.run_id.in_(run.id for run in runs)))
    }
    # A run that is still going, or that broke off, may not have come to every series.
    deciding = [rows[run.id] for run in [run for run in scored if run.status == "succeeded"] or scored]
    shared = set.intersection(*(set(row.series) for row in deciding))
    stated = {row.rank_by: row.higher_is_better for row in deciding if row.rank_by in shared}
    if (name := next(reversed(stated), None) or default_series(shared)) is None:
        return Ranking.of(runs)
    bests = {
        run_id: best_of(name, metrics.read_values(session, run_id, name), stated.get(name))
        for run_id, row in rows.items()
        if name in row.series
    }
    metric = bests[deciding[-1].run_id][0]
    return Ranking(
        metric, {run_id: best for run_id, (own, best) in bests.items() if own == metric and best is not None}
    )


def default_series(names: Iterable[str]) -> str | None:
    """A validation accuracy, else another validation score, else a validation loss. Never the test split."""
    validation = [name for name in names if _words(name) & VALIDATION]
    return (
        _shortest(filter(_is_accuracy, validation))
        or _shortest(name for name in validation if _words(name) & HIGHER_IS_BETTER and _rises(name))
        or _shortest(name for name in validation if not _rises(name))
    )


def best_of(
    name: str, values: NDArray[np.float64], higher_is_better: bool | None
) -> tuple[Metric, float | None]:
    rises = _rises(name) if higher_is_better is None else higher_is_better
    values = values[np.isfinite(values)]
    if (
        rises
        and _is_accuracy(name)
        and _words(name) & VALIDATION
        and len(values)
        and 0 <= values.max() <= 100
    ):
        return ACCURACY, float(_as_fractions(values).max())
    best = float(values.max() if rises else values.min()) if len(values) else None
    return Metric(name=name, label=name, higher_is_better=rises), best


def _as_fractions(accuracies: NDArray[np.float64]) -> NDArray[np.float64]:
    """A series that passes 1 is in per cent."""
    return accuracies / 100 if (accuracies[np.isfinite(accuracies)] > 1).any() else accuracies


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
