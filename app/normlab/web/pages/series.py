"""Which charts a tracked run gets, whose series may have any names."""

import re
from collections import defaultdict
from collections.abc import Iterable

from normlab.service.store.tables import Run
from normlab.web.pages.charts import Line, LineChart
from normlab.web.pages.styles import NEUTRAL, numbered_style, run_style

MOST_CHARTS = 12

_SPLITS = "train|training|val|valid|validation|eval|test"
# "train/loss", "val_loss" and "Loss/test" all measure the loss.
_SPLIT = re.compile(rf"^({_SPLITS})[/_. -]+(?=.)|(?<=.)[/_. -]+({_SPLITS})$", re.IGNORECASE)


def logged_series(runs: Iterable[Run]) -> list[str]:
    """Those of tracked runs: first the ones that belong to a split, which are what people look for."""
    names = {name for run in runs if run.tracking for name in run.tracking.series}
    return sorted(names, key=lambda name: (not _SPLIT.search(name), name))


def measure_of(series: str) -> str:
    return _SPLIT.sub("", series, count=1)


def tracked_curves(run: Run, search: str, *, log_loss: bool) -> list[LineChart]:
    """A chart for each measure, with a line for each split. The points come over the event stream."""
    by_measure = defaultdict(list)
    for name in logged_series([run]):
        if search.casefold() in name.casefold():
            by_measure[measure_of(name)].append(name)

    charts = []
    for measure, names in by_measure.items():
        log_y = log_loss and "loss" in measure.lower()
        title = (measure if len(names) > 1 else names[0]) + (", log scale" if log_y else "")
        charts.append(LineChart(title=title, lines=_lines(run, names), log_y=log_y))
    return charts


def _lines(run: Run, names: list[str]) -> list[Line]:
    if len(names) == 1:
        return [Line(name=names[0], style=run_style(run.id))]
    training = [name for name in names if "train" in name.lower()][:1]
    others = [name for name in reversed(names) if name not in training]
    styles = [run_style(run.id), *(numbered_style(run.id + index) for index in range(1, len(others)))]
    return [Line(name=name, style=NEUTRAL, faint=True) for name in training] + [
        Line(name=name, style=style) for name, style in zip(others, styles, strict=True)
    ]
