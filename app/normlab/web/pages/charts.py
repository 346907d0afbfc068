"""What a chart is told to draw. It reaches the chart's element in the browser as JSON."""

from pydantic import Field

from normlab.records import Record
from normlab.web.pages.styles import Style

METRIC_TITLES: dict[str, str] = {
    "val/accuracy": "Validation accuracy",
    "val/loss": "Validation loss",
    "train/accuracy": "Training accuracy",
    "train/loss": "Training loss",
}


def is_accuracy(metric: str) -> bool:
    return metric.endswith("/accuracy")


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
    faint: bool = False


def is_fraction(metric: str, lines: list[Line]) -> bool:
    """A tracked run may log its accuracy from 0 to 100."""
    return is_accuracy(metric) and not any(value > 1 for line in lines for value in line.y)


class LineChart(Record):
    title: str
    """A zoom lasts for as long as the title stays the same."""
    lines: list[Line]
    x_title: str = "step"
    ticks: list[tuple[float, str]] | None = None
    """Places and their labels. Without them the axis counts steps from 0."""
    log_x: bool = False
    log_y: bool = False
    percent: bool = False
    y_include: list[float] | None = None
    """Values that the axis reaches whatever the lines do."""
