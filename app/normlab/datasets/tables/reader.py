"""Reads a table into one float32 for each kept column: the number, a category's index, or NaN."""

from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Scratch
from normlab.datasets.format import Column
from normlab.datasets.labels import some_of, split_targets
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.classes import read_classes
from normlab.datasets.tables.columns import check_numbers, describe_columns
from normlab.datasets.tables.numbers import define_number_macro, find_decimal_mark, survey_columns
from normlab.datasets.tables.selection import Selection, select_columns
from normlab.datasets.tables.spellings import MISSING
from normlab.datasets.tables.store import Table, open_table
from normlab.datasets.writer import Samples
from normlab.errors import Invalid

CELLS_IN_A_BATCH = 2**16

VIEWS = """
CREATE VIEW marked AS
SELECT line, list_transform(cells, lambda cell, position: CASE
    WHEN list_contains(getvariable('always_missing'), cell) THEN NULL
    WHEN list_contains(getvariable('usually_missing'), cell)
        AND NOT list_contains(getvariable('categorical'), position) THEN NULL
    ELSE cell END) AS cells
FROM written;

CREATE VIEW labelled AS
SELECT row_number() OVER () - 1 AS rank, * FROM marked WHERE cells[getvariable('label')] IS NOT NULL;

CREATE VIEW labelled_cells AS
SELECT rank, line, generate_subscripts(cells, 1) AS position, unnest(cells) AS cell FROM labelled;
"""


def read_table(path: Path, options: DatasetOptions, scratch: Scratch) -> Samples:
    try:
        return _read(open_table(path, options, scratch), options)
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].replace(str(path), "the upload")
        raise Invalid.at("file", f"The table cannot be read. {cause}") from None


def _read(table: Table, options: DatasetOptions) -> Samples:
    selection = select_columns(table, options)
    _drop_unlabelled_rows(table, selection, options)
    surveys = survey_columns(table)
    if not surveys:
        raise Invalid.at("file", f"No row has a label in {table.name(selection.label)!r}.")

    candidates = {
        position: surveys[position]
        for position in selection.features
        if position not in selection.categorical and surveys[position].is_mostly_numbers
    }
    decimal = options.decimal or find_decimal_mark(table, candidates)
    define_number_macro(table, decimal)
    numeric = check_numbers(table, candidates, decimal)

    label = selection.label
    if options.task == "regression":
        targets = table.rows("SELECT number(cells[$1]) FROM labelled", label)
        labels = split_targets(np.array(targets, np.float32).ravel(), None, options.seed)
    else:
        labels = read_classes(
            table, label, surveys[label], decimal, label in selection.categorical, options.seed
        )
    features = {position: surveys[position] for position in selection.features}
    columns = describe_columns(table, features, numeric, labels)
    if not columns:
        raise Invalid.at("file", f"No column is left to predict {table.name(label)!r} from.")
    return Samples(
        labels=labels,
        shape=(len(columns),),
        dtype=np.dtype(np.float32),
        chunks=_encode(table, columns),
        columns=list(columns.values()),
        label=table.name(label),
        warnings=table.warnings,
    )


def _drop_unlabelled_rows(table: Table, selection: Selection, options: DatasetOptions) -> None:
    table.set(
        always_missing=["", *map(str.strip, options.missing)],
        usually_missing=MISSING,
        categorical=[0, *selection.categorical],  # No column is 0, and DuckDB cannot type an empty list.
        label=selection.label,
    )
    table.database.execute(VIEWS)
    [(count, first)] = table.rows(
        "SELECT count(*), min(line) FROM marked WHERE cells[getvariable('label')] IS NULL"
    )
    if count:
        rows = "1 row has no label, and was" if count == 1 else f"{count:,} rows have no label, and were"
        table.warnings.append(f"{rows} dropped. The first is {table.row_word} {first}.")


def _encode(table: Table, columns: dict[int, Column]) -> Iterator[NDArray[np.float32]]:
    is_number = np.array([column.categories is None for column in columns.values()])
    positions = np.array(list(columns))
    indices = [
        {category: index for index, category in enumerate(column.categories)}
        for column in columns.values()
        if column.categories
    ]
    query = """
        SELECT line, [number(cell) FOR cell IN list_select(cells, $1::INT[])], list_select(cells, $2::INT[])
        FROM labelled
    """
    size = max(1, CELLS_IN_A_BATCH // len(columns))
    for batch in table.batches(size, query, positions[is_number].tolist(), positions[~is_number].tolist()):
        lines, numbers, texts = zip(*batch, strict=True)
        chunk = np.empty((len(batch), len(columns)), np.float32)
        with np.errstate(over="ignore"):
            chunk[:, is_number] = np.array(numbers, np.float32)
        chunk[:, ~is_number] = np.array([list(map(dict.get, indices, row)) for row in texts], np.float32)
        for row, column in np.argwhere(np.isinf(chunk))[:1]:
            name = some_of([table.name(positions[column])])
            raise Invalid.at(
                "file", f"The number in {table.row_word} {lines[row]} of {name} is past float32."
            )
        yield chunk
