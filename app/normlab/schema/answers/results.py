"""What a run leaves: its network, curves, layers' histories and checkpoints."""

from collections.abc import Iterator
from typing import Any

from normlab.diagnosis.rules.stability import Activation
from normlab.frames import Row, Tabular
from normlab.records import CheckpointRef, Record, Scores, Series, StoredFile
from normlab.schema.answers.base import FromRow
from normlab.spec import LayerSummary


class Network(Record):
    layers: list[LayerSummary]
    parameter_count: int


class Metrics(Record):
    series: dict[str, Series]


class Curves(Record):
    runs: dict[int, dict[str, Series]]
    """Each run's series, by its id."""


class RecordedLayer(Record):
    layer: str
    """The prefix of the layer's keys in a checkpoint."""
    type: str
    channels: int


class LayerHistory(Record, Tabular):
    steps: list[int]
    series: dict[str, list[list[float]]]
    """A row for each step and a column for each channel, or one for the layer. NaN where there is none."""
    true_mean: list[float] | None = None
    """Of each channel, measured on training data by the diagnosis. Null until there is one."""
    true_var: list[float] | None = None
    diagnosed_mean: list[float] | None = None
    """The running mean when the true one was measured. A tracked run may have trained on since."""
    diagnosed_var: list[float] | None = None

    def to_rows(self) -> list[Row]:
        """One for each step and channel. A value for the whole layer is repeated for every channel."""
        channels = max((len(rows[0]) for rows in self.series.values()), default=0)
        return [
            {"step": step, "channel": channel}
            | {name: rows[index][channel % len(rows[index])] for name, rows in self.series.items()}
            for index, step in enumerate(self.steps)
            for channel in range(channels)
        ]

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter({"steps": self.steps, "series": list(self.series)}.items())


class ActivationHistory(Record, Tabular):
    steps: list[int]
    series: dict[Activation, dict[str, list[float | None]]]
    """For each layer, in the order in which they run, a value for each step. Null where there is none."""

    def to_rows(self) -> list[Row]:
        """One for each step and layer."""
        layers = dict.fromkeys(layer for each in self.series.values() for layer in each)
        return [
            {"step": step, "layer": layer}
            | {name: each[layer][index] if layer in each else None for name, each in self.series.items()}
            for index, step in enumerate(self.steps)
            for layer in layers
        ]

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter({"steps": self.steps, "series": list(self.series)}.items())


class Checkpoint(FromRow):
    ref: CheckpointRef
    step: int
    scores: Scores
    files: list[StoredFile]
    recommended: bool = False
    """The one to take: `best`, unless the run has a problem that a better-scoring checkpoint repairs."""
