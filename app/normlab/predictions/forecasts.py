"""The next steps of each series, and scores on the windows whose truth the data has."""

from collections.abc import Iterator

import numpy as np

from normlab.datasets.new_data import Chunk, Encoded
from normlab.predictions.results import Columns
from normlab.predictions.stream import NOT_FINITE, Forward, Stream
from normlab.records import PredictionSummary
from normlab.scores.metrics import LOSS
from normlab.spec.lazy import Tensor, torch
from normlab.spec.tasks.sequences import Forecast


class ForecastStream(Stream):
    def __init__(self, encoded: Encoded, forward: Forward, batch_size: int, task: Forecast) -> None:
        super().__init__(encoded.rows, encoded.carried, ["prediction"])
        self._encoded, self._forward, self._batch_size, self._task = encoded, forward, batch_size, task
        self._baselines = [*task.naive_models().values(), self._mean]
        self._sums = torch.zeros(1 + len(self._baselines), task.condensed_width, dtype=torch.float64)
        self._windows = 0

    def __iter__(self) -> Iterator[Columns]:
        for chunk in self._encoded:
            if chunk.y is not None:
                self._score(chunk)
                yield {}
                continue
            [outputs] = self._forward(chunk.x)
            notes = chunk.notes if np.isfinite(outputs).all() else [NOT_FINITE] * len(outputs)
            assert notes
            yield self._part(chunk.carried.values(), [list(map(float, outputs.astype(str)))], notes)

    def _mean(self, windows: Tensor) -> Tensor:
        return self._task.baseline_output.expand(len(windows), -1)

    def _score(self, chunk: Chunk) -> None:
        windows, targets = torch.from_numpy(chunk.x), torch.from_numpy(np.asarray(chunk.y))
        own = [torch.from_numpy(self._forward(batch.numpy())) for batch in windows.split(self._batch_size)]
        forecasts = [torch.cat(own), *(model(windows) for model in self._baselines)]
        self._sums += torch.stack([self._task.condense(each, targets).double().sum(0) for each in forecasts])
        self._windows += len(windows)

    def summary(self) -> PredictionSummary:
        summary = self._summary(self._encoded.report.messages())
        if self._windows and self._sums.isfinite().all():
            summary.scores, *baselines = (self._task.scores(sums[None], sums[None]) for sums in self._sums)
            summary.baseline = min(baselines, key=lambda scores: scores[LOSS.name])
            summary.scored_rows, summary.scored_unit = self._windows, "window"
        return summary
