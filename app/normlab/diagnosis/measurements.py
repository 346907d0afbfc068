"""What the training process measures at the end of a run. The rules read nothing else of it."""

from normlab.records import Record


class Accuracies(Record):
    """The final weights on the validation data, by the statistics that normalize. Null: not measured."""

    running: float | None = None
    """With the running statistics: what eval mode scores."""
    precise: float | None = None
    """With statistics estimated afresh from the training data."""
    batch: float | None = None
    """With each batch's own statistics, as in train mode."""


class LayerMeasurements(Record):
    """One layer that keeps running statistics. Each list has a value for each channel."""

    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    running_mean: list[float]
    running_var: list[float]
    true_mean: list[float]
    true_var: list[float]
    """Of the layer's input over the training data, with dropout off."""


class Divergence(Record):
    step: int
    layer: str | None = None
    """The first layer whose values were not finite; null if only the loss was not."""


class Measurements(Record):
    format_version: int = 1
    accuracy: Accuracies = Accuracies()
    layers: list[LayerMeasurements] = []  # noqa: RUF012
    divergence: Divergence | None = None
