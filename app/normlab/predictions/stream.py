"""Sends encoded data through a model one batch at a time, so that memory does not grow with the rows."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from normlab.datasets.format import Manifest
from normlab.datasets.new_data import Chunk, Encoded, Note
from normlab.datasets.preview import cells_of
from normlab.predictions.results import Columns
from normlab.predictions.scorer import Scorer
from normlab.records import PredictedRow, PredictionSummary
from normlab.scores.formulas import Array

NOTE = "prediction_note"
NOT_FINITE = Note("the output of the model is not finite", refuses=True)

PREVIEW_ROWS = 10
PREVIEW_COLUMNS = 4
PREVIEW_CLASSES = 5
PREVIEW_CHARACTERS = 100


class PredictionStream:
    """Iterate over it once for the rows, and then take its `summary`."""

    def __init__(
        self,
        manifest: Manifest,
        encoded: Encoded,
        forward: Callable[[Array], Array],
        batch_size: int,
        scorer: Scorer,
    ) -> None:
        self.rows, self.rows_done = encoded.rows, 0
        self._classes, self._encoded, self._scorer = manifest.classes, encoded, scorer
        self._forward, self._batch_size = forward, batch_size
        self._predicted = list(scorer.task.prediction_columns(scorer.task.baseline_output.numpy()[None]))
        self.columns = [*_apart_from([*self._predicted, NOTE], encoded.carried), *self._predicted, NOTE]
        self._inputs = manifest.columns if encoded.rows == 1 else []
        self._preview: list[PredictedRow] = []
        self._refused = self._not_finite = 0

    def __iter__(self) -> Iterator[Columns]:
        for batch in in_batches(self._encoded, self._batch_size):
            outputs = self._forward(batch.x)
            notes = list(batch.notes or [None] * len(outputs))
            for row in np.flatnonzero(~np.isfinite(outputs).all(axis=1)).tolist():
                self._not_finite += 1
                notes[row] = NOT_FINITE
            refused = np.array([note is not None and note.refuses for note in notes])
            self._refused += int(refused.sum())
            predicted = list(self._scorer.task.prediction_columns(outputs).values())
            for row in np.flatnonzero(refused).tolist():
                for cells in predicted:
                    cells[row] = None
            if batch.y is not None:
                self._scorer.add(outputs[~refused & batch.labelled], batch.y[~refused & batch.labelled])

            texts = [note.text if note else "" for note in notes]
            part = dict(zip(self.columns, [*batch.carried.values(), *predicted, texts], strict=True))
            wanted = min(PREVIEW_ROWS - len(self._preview), len(outputs))
            self._preview += [self._preview_of(part, row, batch.x[row]) for row in range(wanted)]
            self.rows_done += len(outputs)
            yield part

    def summary(self) -> PredictionSummary:
        report = self._encoded.report
        warnings = report.messages()
        if self._not_finite:
            warnings.append(
                f"{self._not_finite:,} of {self.rows:,} rows are neither predicted nor scored, because the "
                "model's output is not finite. They hold extreme values, or its training diverged."
            )
        scores, baseline = self._scorer.scores()
        return PredictionSummary(
            rows=self.rows,
            refused=self._refused,
            preview=self._preview,
            scored_rows=self._scorer.rows,
            scores=scores,
            baseline=baseline,
            unseen={name: tally.count for name, tally in report.unseen.items()},
            unreadable={name: tally.count for name, tally in report.unreadable.items()},
            warnings=[_printable(warning) for warning in warnings],
        )

    def _preview_of(self, part: Columns, row: int, x: Array) -> PredictedRow:
        cells = cells_of(x, self._inputs) if self._inputs else []
        inputs = {_printable(column.name): cell for column, cell in zip(self._inputs, cells, strict=True)}
        carried = self.columns[: len(self._encoded.carried)][:PREVIEW_COLUMNS]
        prediction, *probabilities = (part[name][row] for name in self._predicted)
        by_class = [] if prediction is None else list(zip(self._classes, probabilities, strict=False))
        return PredictedRow(
            carried={_printable(name): _printable(part[name][row][:PREVIEW_CHARACTERS]) for name in carried},
            prediction=prediction,
            note=_printable(part[NOTE][row]),
            inputs=inputs,
            probabilities=dict(
                sorted(by_class, key=lambda pair: (pair[0] != prediction, -pair[1]))[:PREVIEW_CLASSES]
            ),
        )


def _apart_from(taken: list[str], names: list[str]) -> list[str]:
    """A file of earlier predictions brings a column `prediction` of its own."""
    used, renamed = set(taken), []
    for name in names:
        while name in used:
            name = f"input_{name}"
        used.add(name)
        renamed.append(name)
    return renamed


def _printable(text: str) -> str:
    """A file's name may hold bytes that are no UTF-8, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()


def in_batches(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """All but the last have exactly `size` rows, as when the run was scored, whatever the file's format."""
    pending: list[Chunk] = []
    missing = size
    for chunk in chunks:
        start = 0
        while start < len(chunk.x):
            pending.append(piece := _rows(chunk, slice(start, start + missing)))
            start, missing = start + len(piece.x), missing - len(piece.x)
            if not missing:
                yield _joined(pending)
                pending, missing = [], size
    if pending:
        yield _joined(pending)


def _rows(chunk: Chunk, rows: slice) -> Chunk:
    carried = {name: cells[rows] for name, cells in chunk.carried.items()}
    return Chunk(
        chunk.x[rows], carried, None if chunk.y is None else chunk.y[rows], chunk.notes and chunk.notes[rows]
    )


def _joined(chunks: list[Chunk]) -> Chunk:
    labels = [chunk.y for chunk in chunks if chunk.y is not None]
    return Chunk(
        np.concatenate([chunk.x for chunk in chunks]),
        {name: [cell for chunk in chunks for cell in chunk.carried[name]] for name in chunks[0].carried},
        np.concatenate(labels) if labels else None,
        [note for chunk in chunks for note in chunk.notes or ()] or None,
    )
