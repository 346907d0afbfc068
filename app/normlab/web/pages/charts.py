"""What a chart is told to draw. It reaches the chart's element in the browser as JSON."""

from pydantic import Field

from normlab.records import Record
from normlab.scores.metrics import LOSS, METRICS, Metric
from normlab.spec.tasks import TASKS
from normlab.web.pages.styles import Style

METRIC_TITLES: dict[str, str] = {
    f"{split}/{name}": f"{title} {metric.label}"
    for split, title in (("val", "Validation"), ("train", "Training"))
    for name, metric in METRICS.items()
}


def trained_series(metric: Metric, task: str) -> list[str]:
    """The scores that a worker logs for a run with this deciding metric, the most telling first."""
    default = TASKS[task].followed_metric()
    validated = dict.fromkeys(f"val/{each.name}" for each in (metric, default, LOSS))
    return [*validated, f"train/{default.name}", "train/loss"]


def metric_of(series: str) -> Metric | None:
    return METRICS.get(series.rpartition("/")[2])


def is_training(metric: str) -> bool:
    return metric.startswith(("train/", "train_"))


class Line(Record):
    name: str
    style: Style
    x: list[float] = Field(default_factory=list)
    y: list[float] = Field(default_factory=list)
    low: list[float] = Field(default_factory=list)
    """With `high`, a band around the line."""
    high: list[float] = Field(default_factory=list)
    hollow: list[bool] = Field(default_factory=list)
    """If given, every point is drawn, and these as outlines."""
    faint: bool = False
    dots: bool = False
    """Whether to draw the points alone."""


def is_fraction(metric: str, lines: list[Line]) -> bool:
    """A tracked run may log its accuracy from 0 to 100."""
    known = metric_of(metric)
    return bool(known and known.percent) and not any(value > 1 for line in lines for value in line.y)


class LineChart(Record):
    title: str
    """A zoom lasts for as long as the title stays the same."""
    lines: list[Line]
    x_title: str = "step"
    y_title: str = ""
    x_is_step: bool = True
    """If not, x is a quantity like y, and the pointer picks the nearest point."""
    ticks: list[tuple[float, str]] | None = None
    """Places and their labels. Without them the axis counts steps from 0."""
    log_x: bool = False
    log_y: bool = False
    percent: bool = False
    y_include: list[float] | None = None
    """Values that the axis reaches whatever the lines do."""
