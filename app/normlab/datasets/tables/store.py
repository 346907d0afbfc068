"""Brings a text or Parquet table into DuckDB as `written(line, cells)`: a list of texts for each row."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb

from normlab.datasets.archive import Scratch, starts_with
from normlab.datasets.labels import some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.layout import LONGEST_LINE, Layout, data_rows, find_layout, read_lines
from normlab.datasets.writer import check_unpacked_size
from normlab.errors import Invalid

CELL_BREAK = "\0"  # No line that `read_lines` yields holds it.
NOT_SCALAR = ("list", "array", "struct", "map", "union", "blob")


@dataclass(frozen=True)
class Table:
    database: duckdb.DuckDBPyConnection
    names: list[str]
    """Empty where the file gives a column no name."""
    row_word: str
    """What a message calls the place of a row: a line of text, or a row of Parquet."""
    usual_decimal: str | None = "point"
    """What 1.234 has, where no other number tells."""
    nested: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def name(self, position: int) -> str:
        return self.names[position - 1] or f"column{position}"

    def set(self, **variables: object) -> None:
        """Users' text reaches a view only this way, as a value, and never as SQL."""
        for name, value in variables.items():
            self.database.execute(f"SET VARIABLE {name} = $1", [value])

    def rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self.database.execute(query, parameters).fetchall()

    def batches(self, size: int, query: str, *parameters: object) -> Iterator[list[tuple[Any, ...]]]:
        result = self.database.execute(query, parameters)
        while batch := result.fetchmany(size):
            yield batch


def open_table(path: Path, options: DatasetOptions, scratch: Scratch) -> Table:
    # One thread keeps the rows in order without holding any back.
    database = duckdb.connect(
        config={
            "threads": 1,
            "temp_directory": str(scratch.folder / "spill"),
            "autoinstall_known_extensions": False,
        }
    )
    database.execute("SET enable_progress_bar = false")
    if starts_with(path, b"PAR1"):
        return _open_parquet(database, path, scratch)
    return _open_text(database, path, options, scratch)


def _open_parquet(database: duckdb.DuckDBPyConnection, path: Path, scratch: Scratch) -> Table:
    source = database.read_parquet(str(path))
    [(rows,)] = source.count("*").fetchall()
    check_unpacked_size(4 * rows * len(source.columns), scratch.limits)
    nested = [position for position, type_ in enumerate(source.types, start=1) if type_.id in NOT_SCALAR]
    cells = ", ".join(
        f"coalesce(nfc_normalize(trim(#{position + 1}::VARCHAR)), '')"
        for position in range(len(source.types))
    )
    source.select(f"row_number() OVER () AS line, [{cells}] AS cells").create_view("written")
    return Table(database, [name.strip() for name in source.columns], "row", nested=nested)


def _open_text(
    database: duckdb.DuckDBPyConnection, path: Path, options: DatasetOptions, scratch: Scratch
) -> Table:
    layout = find_layout(read_lines(path, options.encoding), options)
    clean = scratch.folder / "rows.csv"
    with clean.open("w", encoding="utf-8", errors="replace", newline="") as file:
        rows = data_rows(read_lines(path, options.encoding), layout)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows((row.line, CELL_BREAK.join(row.cells)) for row in rows)
    source = database.read_csv(
        str(clean),
        auto_detect=False,
        header=False,
        columns={"line": "BIGINT", "text": "VARCHAR"},
        quotechar='"',
        escapechar='"',
        max_line_size=4 * LONGEST_LINE,
    )
    source.select("line, string_split(text, chr(0)) AS cells").create_view("written")
    usual_decimal = "point" if layout.delimiter in ("comma", "space") else None
    return Table(database, _names(layout), "line", usual_decimal, warnings=_warnings(layout))


def _names(layout: Layout) -> list[str]:
    if layout.header is None:
        return [""] * layout.width
    names = layout.header.cells
    if len(names) == layout.width - 1:  # R and pandas give the column of row names no cell in the header.
        return ["", *names]
    if len(names) < layout.width or layout.header.reach > layout.width:
        raise Invalid.at(
            "file",
            f"Line {layout.header.line} names {layout.header.reach} columns, but the rows under it have "
            f"{layout.width}. Mend it, or set `delimiter` if it is not {layout.delimiter}.",
        )
    return names[: layout.width]


def _warnings(layout: Layout) -> list[str]:
    warnings = []
    if titles := [" ".join(filter(None, row.cells)) for row in layout.titles]:
        warnings.append(f"The lines above the table were skipped: {some_of(titles, 3)}.")
    if layout.header is None:
        warnings.append(
            f"The table has no header, so its columns are named column1 to column{layout.width}. "
            "If the first row does hold names, set `header` to true."
        )
    elif len(layout.header.cells) < layout.width:
        warnings.append("The header is one name short, so the first column was taken to be the unnamed one.")
    return warnings
