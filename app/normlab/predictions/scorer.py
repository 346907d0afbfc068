"""Gathers the new rows that came with labels, for their task to score."""

from typing import IO

import numpy as np

from normlab.scores.formulas import Array
from normlab.spec.lazy import torch
from normlab.spec.tasks import Task


class Scorer:
    """An AUC needs every row's outputs at once. They wait in the file `spool`, since classes may be many."""

    def __init__(self, task: Task, spool: IO[bytes]) -> None:
        self.task, self.rows = task, 0
        self._spool = spool
        self._labels: list[Array] = []

    def add(self, outputs: Array, labels: Array) -> None:
        condensed = self.task.condense(torch.from_numpy(outputs).float(), torch.from_numpy(labels))
        self._spool.write(condensed.numpy().tobytes())
        self._labels.append(labels)
        self.rows += len(labels)

    def scores(self) -> tuple[dict[str, float], dict[str, float]]:
        """The model's, and those of a model that ignores its input."""
        if not self.rows:
            return {}, {}
        self._spool.flush()
        outputs = torch.from_numpy(np.memmap(self._spool, np.float32, "r+").reshape(self.rows, -1))
        labels = torch.from_numpy(np.concatenate(self._labels))
        return self.task.scores(outputs, labels), self.task.baseline(labels)
