"""Opens a table of any format, on disk or in memory, as names and rows of cells."""

import glob
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from normlab.datasets.archive import Scratch, check_unpacked_size, starts_with
from normlab.datasets.names import some_of
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables import arff, workbooks
from normlab.datasets.tables.cells import text_of, to_cell
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.table import CELLS_IN_A_BATCH, RawTable, Row
from normlab.datasets.tables.text import open_text, read_delimited, read_lines
from normlab.errors import Invalid

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

NOT_SCALAR = ("list", "array", "struct", "map", "union", "blob")
SMALL_JSON_BYTES = 100_000
JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
RECORDS = 'JSON must be records, one on each line or in an array: [{"size": 1.5, "label": "a"}, …].'


def open_table(path: Path, options: ReadingOptions, expected: Expected, scratch: Scratch) -> RawTable:
    if starts_with(path, b"PAR1"):
        return _read_parquet(path, scratch)
    if starts_with(path, workbooks.MAGICS):
        return workbooks.read_workbook(path, options, expected, scratch)
    with open_text(path, options.encoding) as file:
        is_json = JSON_START.match(file.read(4096).removeprefix("\ufeff"))
    if is_json:
        return _read_json(path, options.encoding, scratch)
    if arff.is_arff(read_lines(path, options.encoding)):
        return arff.read_arff(read_lines(path, options.encoding))
    return read_delimited(path, options, expected)


def from_values(names: Sequence[object], rows: Iterable[Sequence[object]]) -> RawTable:
    """For rows of Python objects."""
    header = [text_of(to_cell(name)) for name in names]
    nested: set[str] = set()

    def converted() -> Iterator[Row]:
        for number, values in enumerate(rows, start=1):
            if len(values) != len(header):
                raise Invalid.at(
                    "file", f"Row {number} has {len(values)} cells, and the first has {len(header)}."
                )
            pairs = zip(header, values, strict=True)
            nested.update(
                name for name, value in pairs if isinstance(value, list | dict | bytes | np.ndarray)
            )
            yield Row(number, [to_cell(value) for value in values])

    return RawTable(header, converted(), nested=nested)


def from_records(records: Callable[[], Iterable[object]]) -> RawTable:
    """Goes through the records twice, since any of them may bring a new key."""

    def flattened() -> Iterator[dict[str, object]]:
        for number, record in enumerate(records(), start=1):
            if not isinstance(record, Mapping):
                raise Invalid.at("file", f"Row {number} is {some_of([str(record)])}. {RECORDS}")
            yield dict(_flatten(record))

    names = list({name: None for record in flattened() for name in record})
    return from_values(names, ([record.get(name) for name in names] for record in flattened()))


def _flatten(record: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def _duckdb(path: Path, scratch: Scratch) -> Iterator["DuckDBPyConnection"]:
    import duckdb  # Only Parquet and JSON pay for loading it.

    # One thread keeps the rows in order without holding any back.
    config = {"threads": "1", "temp_directory": str(scratch.folder), "autoinstall_known_extensions": "false"}
    try:
        with duckdb.connect(config={**config}) as database:
            database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            yield database
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].replace(str(path), "the upload")
        raise Invalid.at("file", f"The table cannot be read. {cause}") from None


def _fetch(path: Path, scratch: Scratch, query: str, width: int) -> Iterator[tuple[Any, ...]]:
    with _duckdb(path, scratch) as database:
        result = database.execute(query, [glob.escape(str(path))])
        while batch := result.fetchmany(max(1, CELLS_IN_A_BATCH // width)):
            yield from batch


def _read_parquet(path: Path, scratch: Scratch) -> RawTable:
    # DuckDB would take * and [ in a user's path for a pattern, and a folder such as year=2024 for a column.
    source, pattern = "read_parquet($1, hive_partitioning = false)", glob.escape(str(path))
    with _duckdb(path, scratch) as database:
        [(count,)] = database.execute(f"SELECT count(*) FROM {source}", [pattern]).fetchall()
        described = database.sql(f"FROM {source}", params=[pattern])
        # DuckDB's own names ignore letter case: it calls the second of X and x "x_1".
        schema = database.execute("SELECT name, num_children FROM parquet_schema($1)", [pattern]).fetchall()
        types = [type_.id for type_ in described.types]
    names = [text_of(to_cell(name)) for name in _top_level(schema)]
    check_unpacked_size(4 * count * len(types), scratch.limits)
    cells = ", ".join(
        f"#{position}::VARCHAR" + ("::DOUBLE" if type_ in ("float", "double", "decimal") else "")
        for position, type_ in enumerate(types, start=1)
    )
    rows = _fetch(path, scratch, f"SELECT {cells} FROM {source}", len(types))
    return RawTable(
        names,
        (Row(number, [to_cell(value) for value in row]) for number, row in enumerate(rows, start=1)),
        declared_text=frozenset(
            name for name, type_ in zip(names, types, strict=True) if type_ in ("varchar", "enum")
        ),
        nested={name for name, type_ in zip(names, types, strict=True) if type_ in NOT_SCALAR},
    )


def _top_level(schema: Sequence[tuple[str, int | None]]) -> Iterator[str]:
    """The schema is a tree, listed from its root with each node before its children."""
    descendants = 0
    for name, children in schema[1:]:
        if not descendants:
            yield name
        descendants = max(descendants - 1, 0) + (children or 0)


def _read_json(path: Path, encoding: str | None, scratch: Scratch) -> RawTable:
    """DuckDB only cuts the file into records. Its guesses of types would swap days and months unasked."""
    with (
        open_text(path, encoding) as source,
        (utf8 := scratch.new_file()).open("w", encoding="utf-8") as copy,
    ):
        copy.write(source.read(1).removeprefix("\ufeff"))
        shutil.copyfileobj(source, copy)

    def records() -> Iterator[object]:
        if small := _small_records(utf8):
            yield from small
            return
        query = "SELECT json::VARCHAR FROM read_json_objects($1, format = 'auto')"
        for number, (text,) in enumerate(_fetch(utf8, scratch, query, width=64), start=1):
            try:
                record = json.loads(text or "null")
            except (ValueError, RecursionError) as error:
                raise Invalid.at("file", f"Row {number} is no valid JSON: {error}.") from None
            yield record

    if len(first := list(itertools.islice(records(), 2))) == 1 and _holds_a_table(first[0]):
        raise Invalid.at(
            "file", f'{RECORDS} This is one object. pandas writes records with orient="records".'
        )
    return from_records(records)


def _small_records(path: Path) -> list[object] | None:
    """Connecting to DuckDB takes 20 ms, and a prediction for a few rows 5. It reads all that is unusual."""
    if path.stat().st_size > SMALL_JSON_BYTES:
        return None
    content = path.read_bytes().strip()
    try:
        records = json.loads(content) if content[:1] == b"[" else list(map(json.loads, content.splitlines()))
    except (ValueError, RecursionError):
        return None
    return records if all(isinstance(record, dict) for record in records) else None


def _holds_a_table(record: object) -> bool:
    values = list(record.values()) if isinstance(record, dict) else []
    return any(isinstance(value, list) for value in values) or all(
        isinstance(value, dict) for value in values
    )
