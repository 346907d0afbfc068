"""An experiment's comparisons: who stands where under each condition, and how the learning rate matters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy.orm import Session

from normlab.comparison import Comparison, Contender, SummaryItem
from normlab.comparison.learning_rates import rate_path, rate_points
from normlab.service.scores import recommended_first
from normlab.service.store.checkpoints import list_checkpoints
from normlab.service.store.tables import Checkpoint, Run
from normlab.web.pages.charts import Line, LineChart
from normlab.web.pages.formats import capitalized
from normlab.web.pages.styles import Style, numbered_style, told_apart
from normlab.web.pages.sweep import MOST_LINES, Sweep

MOST_PANELS = 12
MOST_CONTENDERS = 50
# Past this, the error of a rate that nearly diverged would flatten all the others.
_WIDEST_LINEAR_RANGE = 10


@dataclass(frozen=True)
class Entry:
    contender: Contender
    item: SummaryItem
    style: Style


@dataclass(frozen=True)
class Panel:
    comparison: Comparison
    entries: list[Entry]
    featured: Entry
    """The recommended one, or else the first."""
    run: Run | None
    """Its best seed."""
    checkpoint: Checkpoint | None
    """That run's model to download. A tracked run has none, nor has one that does not beat the baseline."""
    chart: LineChart | None


def panels(session: Session, sweep: Sweep) -> Iterator[Panel]:
    for comparison in sweep.summary.comparisons[:MOST_PANELS]:
        contenders = comparison.contenders[:MOST_CONTENDERS]
        items = [sweep.summary.items[each.item] for each in contenders]
        styles = told_apart(map(sweep.style, items))
        if len(set(styles)) < len(styles):  # One norm has more variants than there are dashes.
            styles = told_apart(map(numbered_style, range(len(items))))
        entries = list(map(Entry, contenders, items, styles))
        featured = next((each for each in entries if each.contender is comparison.choice), entries[0])
        item = featured.item
        run = session.get(Run, item.best_run_id) if item.best_run_id else None
        checkpoint = _download(session, run) if run and item.beats_baseline is not False else None
        chart = learning_rate_chart(sweep, comparison, entries[:MOST_LINES])
        yield Panel(comparison, entries, featured, run, checkpoint, chart)


def _download(session: Session, run: Run) -> Checkpoint | None:
    checkpoints = list_checkpoints(session, run.id) if run.kind == "trained" else []
    return next(iter(recommended_first(run, checkpoints)), None)


def learning_rate_chart(sweep: Sweep, comparison: Comparison, entries: list[Entry]) -> LineChart | None:
    path = next(filter(None, (rate_path(entry.item, entry.contender.chosen) for entry in entries)), None)
    if path is None:
        return None
    lines = [line for entry in entries if (line := _line(sweep, entry)).x]
    if not lines:
        return None
    metric, rates = sweep.summary.metric, [rate for line in lines for rate in line.x]
    scores = [score for line in lines for score in line.y if score is not None]
    powers = range(math.floor(math.log10(min(rates))), math.ceil(math.log10(max(rates))) + 1)
    factors = (1,) if len(powers) > 3 else (1, 3)
    title = f"{capitalized(metric.on('validation'))} against learning rate"
    return LineChart(
        title=", ".join(filter(None, [title, comparison.label])),
        lines=lines,
        x_title=path,
        x_is_step=False,
        ticks=[(tick := factor * 10.0**power, f"{tick:g}") for power in powers for factor in factors],
        log_x=True,
        log_y=not metric.higher_is_better and 0 < _WIDEST_LINEAR_RANGE * min(scores) < max(scores),
        percent=metric.percent,
    )


def _line(sweep: Sweep, entry: Entry) -> Line:
    """A rate that only diverged is drawn at the baseline."""
    line = Line(name=entry.contender.name or "score", style=entry.style, x=[])
    for point in rate_points(sweep.summary.items, entry.item, entry.contender.chosen, sweep.summary.metric):
        if (score := entry.item.val_baseline if point.score is None else point.score) is not None:
            line.x.append(point.rate)
            line.y.append(score)
            line.hollow.append(point.is_pruned or point.score is None)
    return line
