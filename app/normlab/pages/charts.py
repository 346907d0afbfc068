"""What a chart is told to draw. It reaches the chart's element in the browser as JSON."""

from pydantic import Field

from normlab.pages.styles import Style
from normlab.records import Record

METRIC_TITLES = {
    "val/accuracy": "Validation accuracy",
    "val/loss": "Validation loss",
    "train/loss": "Training loss",
}


class Line(Record):
    name: str
    style: Style
    x: list[float] = Field(default_factory=list)
    y: list[float] = Field(default_factory=list)
    low: list[float] = Field(default_factory=list)
    """With `high`, a band around the line."""
    high: list[float] = Field(default_factory=list)
    faint: bool = False


class LineChart(Record):
    title: str
    """A zoom lasts for as long as the title stays the same."""
    lines: list[Line]
    x_title: str = "step"
    ticks: list[tuple[float, str]] | None = None
    last_step: int | None = None
    """The axis reaches it from the start, so that it does not move while a run trains."""
    log_x: bool = False
    log_y: bool = False
    percent: bool = False
    y_include: list[float] | None = None
    """Values that the axis reaches whatever the lines do."""
