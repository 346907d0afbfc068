"""Sends encoded data through a model one batch at a time, so that memory does not grow with the rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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

Forward = Callable[[Array], Array]


class Stream(ABC):
    """Iterate over it once for the rows, and then take its `summary`."""

    def __init__(self, rows: int, carried: list[str], predicted: list[str]) -> None:
        self.rows, self.rows_done = rows, 0
        self._carried, self._predicted = _apart_from([*predicted, NOTE], carried), predicted
        self.columns = [*self._carried, *predicted, NOTE]
        self._preview: list[PredictedRow] = []
        self._refused = self._not_finite = 0

    @abstractmethod
    def __iter__(self) -> Iterator[Columns]:
        """Work that makes no rows gives empty parts, between which it can be stopped."""

    @abstractmethod
    def summary(self) -> PredictionSummary: ...

    def _part(
        self, carried: Iterable[list[str]], predicted: list[list[Any]], notes: Sequence[Note | None]
    ) -> Columns:
        for row, note in enumerate(notes):
            if note and note.refuses:
                self._refused += 1
                self._not_finite += note is NOT_FINITE
                for cells in predicted:
                    cells[row] = None
        texts = [note.text if note else "" for note in notes]
        part = dict(zip(self.columns, [*carried, *predicted, texts], strict=True))
        wanted = min(PREVIEW_ROWS - len(self._preview), len(notes))
        self._preview += [self._preview_of(part, row) for row in range(wanted)]
        self.rows_done += len(notes)
        return part

    def _preview_of(self, part: Columns, row: int) -> PredictedRow:
        carried = self._carried[:PREVIEW_COLUMNS]
        return PredictedRow(
            carried={_printable(name): _printable(part[name][row][:PREVIEW_CHARACTERS]) for name in carried},
            prediction=part[self._predicted[0]][row],
            note=_printable(part[NOTE][row]),
            probabilities={},
        )

    def _summary(self, warnings: list[str]) -> PredictionSummary:
        """Without scores."""
        if self._not_finite:
            warnings.append(
                f"{self._not_finite:,} of {self.rows:,} rows are neither predicted nor scored, because the "
                "model's output is not finite. They hold extreme values, or its training diverged."
            )
        return PredictionSummary(
            rows=self.rows,
            refused=self._refused,
            preview=self._preview,
            scored_rows=0,
            scores={},
            baseline={},
            unseen={},
            unreadable={},
            warnings=[_printable(warning) for warning in warnings],
        )


class SampleStream(Stream):
    """A row for each row of a table, image or signal."""

    def __init__(
        self, manifest: Manifest, encoded: Encoded, forward: Forward, batch_size: int, scorer: Scorer
    ) -> None:
        predicted = scorer.task.prediction_columns(scorer.task.baseline_output.numpy()[None])
        super().__init__(encoded.rows, encoded.carried, list(predicted))
        self._classes, self._encoded, self._scorer = manifest.classes, encoded, scorer
        self._forward, self._batch_size = forward, batch_size
        self._inputs = manifest.columns if encoded.rows == 1 else []

    def __iter__(self) -> Iterator[Columns]:
        for batch in in_batches(self._encoded, self._batch_size):
            outputs = self._forward(batch.x)
            notes = list(batch.notes or [None] * len(outputs))
            for row in np.flatnonzero(~np.isfinite(outputs).all(axis=1)).tolist():
                notes[row] = NOT_FINITE
            if batch.y is not None:
                scored = batch.labelled & np.array([not (note and note.refuses) for note in notes])
                self._scorer.add(outputs[scored], batch.y[scored])
            predicted = list(self._scorer.task.prediction_columns(outputs).values())
            part = self._part(batch.carried.values(), predicted, notes)
            if self._inputs:
                cells = zip(self._inputs, cells_of(batch.x[0], self._inputs), strict=True)
                self._preview[0].inputs = {_printable(column.name): cell for column, cell in cells}
            yield part

    def summary(self) -> PredictionSummary:
        report = self._encoded.report
        summary = self._summary(report.messages())
        summary.scored_rows, (summary.scores, summary.baseline) = self._scorer.rows, self._scorer.scores()
        summary.unseen = {name: tally.count for name, tally in report.unseen.items()}
        summary.unreadable = {name: tally.count for name, tally in report.unreadable.items()}
        return summary

    def _preview_of(self, part: Columns, row: int) -> PredictedRow:
        shown = super()._preview_of(part, row)
        if shown.prediction is not None:
            by_class = zip(self._classes, (part[name][row] for name in self._predicted[1:]), strict=False)
            likeliest = sorted(by_class, key=lambda pair: (pair[0] != shown.prediction, -pair[1]))
            shown.probabilities = dict(likeliest[:PREVIEW_CLASSES])
        return shown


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
