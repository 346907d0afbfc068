"""Rows of predictions: in memory, or in a file."""

import csv
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, overload

from normlab.errors import Invalid
from normlab.frames import MOST_ROWS_SHOWN, Row, Tabular, csv_cell, html_table
from normlab.records import PredictionSummary, ResultFormat

Columns = dict[str, list[Any]]
"""Some consecutive rows, column by column."""

SUFFIXES: dict[str, ResultFormat] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


class Predictions(Tabular):
    """One row for each sample or forecast step, in order. Index it by a column's name or a row's number."""

    def __init__(self, parts: Iterable[Columns], summary: PredictionSummary) -> None:
        self.summary = summary
        self.columns: Columns = {}
        for part in parts:
            for name, cells in part.items():
                self.columns.setdefault(name, []).extend(cells)

    @property
    def scores(self) -> dict[str, float]:
        """Empty unless the data came with labels."""
        return self.summary.scores

    @property
    def warnings(self) -> list[str]:
        return self.summary.warnings

    def __len__(self) -> int:
        return self.summary.rows

    def __iter__(self) -> Iterator[Row]:
        return _rows_of(self.columns)

    @overload
    def __getitem__(self, key: str) -> list[Any]: ...
    @overload
    def __getitem__(self, key: int) -> Row: ...
    def __getitem__(self, key: str | int) -> list[Any] | Row:
        if isinstance(key, str):
            return self.columns[key]
        return {name: cells[key] for name, cells in self.columns.items()}

    def to_rows(self) -> list[Row]:
        return list(self)

    def __repr__(self) -> str:
        return f"Predictions(rows={len(self)}, first={self[0]}, scores={self.scores})"

    def _repr_html_(self) -> str:
        shown = [self[row] for row in range(min(len(self), MOST_ROWS_SHOWN))]
        return html_table(
            shown, f"The first {len(shown)} of {len(self):,} rows." if len(shown) < len(self) else ""
        )


def format_of(output: Path) -> ResultFormat:
    if output.suffix.lower() not in SUFFIXES:
        raise Invalid.at(
            "output", f"Predictions are written as .csv or .jsonl, and {output.name!r} is neither."
        )
    return SUFFIXES[output.suffix.lower()]


def write_rows(path: Path, parts: Iterable[Columns], format: ResultFormat) -> None:
    # A file's name may hold bytes that are no UTF-8.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        (_write_csv if format == "csv" else _write_json_lines)(file, parts)


def read_json_lines(path: Path) -> Iterator[Columns]:
    with path.open("rb") as lines:
        for line in lines:
            yield {name: [cell] for name, cell in json.loads(line).items()}


def warn_about(summary: PredictionSummary) -> None:
    """A program that never looks at the summary must still not get wrong predictions in silence."""
    for message in summary.warnings:
        warnings.warn(message, stacklevel=3)


def _write_csv(file: TextIO, parts: Iterable[Columns]) -> None:
    writer = csv.writer(file, lineterminator="\r\n")
    for number, part in enumerate(filter(None, parts)):
        if number == 0:
            writer.writerow(map(csv_cell, part))
        safe = (cells if isinstance(cells[0], float) else map(csv_cell, cells) for cells in part.values())
        writer.writerows(zip(*safe, strict=True))


def _write_json_lines(file: TextIO, parts: Iterable[Columns]) -> None:
    encode = json.JSONEncoder(allow_nan=False).encode
    for part in parts:
        file.writelines(f"{encode(row)}\n" for row in _rows_of(part))


def _rows_of(columns: Columns) -> Iterator[Row]:
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
