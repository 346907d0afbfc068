"""Fits the encoder of an uploaded table, and reads it into one float32 for each kept column."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from normlab.datasets.archive import Scratch
from normlab.datasets.format import SPLITS, Column, DecimalMark, Reading, SplitName
from normlab.datasets.names import left_out, loosely, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.columns import ColumnTyper, category_column, find_date_orders
from normlab.datasets.tables.dates import OrderEvidence
from normlab.datasets.tables.encoder import ColumnEncoder, as_inputs, encode_columns
from normlab.datasets.tables.formats import open_table
from normlab.datasets.tables.inputs import choose_inputs
from normlab.datasets.tables.label_column import keep_labelled, may_be_a_quantity, read_labels
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.missing_codes import find_codes_of_columns
from normlab.datasets.tables.number_formats import (
    NUMBERS,
    Survey,
    assumed_decimal_mark,
    evident_decimal_mark,
    survey_columns,
)
from normlab.datasets.tables.selection import (
    Selection,
    find_columns,
    match_columns,
    select_columns,
    with_missing_emptied,
)
from normlab.datasets.tables.table import RawTable, Table
from normlab.datasets.writer import Samples
from normlab.errors import Fault, Invalid


@dataclass(frozen=True)
class TableFile:
    path: Path
    name: str = ""
    """For messages, where there are several."""
    split: SplitName = "train"


@dataclass(frozen=True)
class Loaded:
    """An upload's cells, before anything is known of what they hold."""

    table: Table
    raw: RawTable
    selection: Selection
    reading: Reading
    warnings: list[str]


def load_tables(files: Sequence[TableFile], options: DatasetOptions, scratch: Scratch) -> Loaded:
    """The first file says which columns there are, and the others must have them too."""
    first, *others = files
    with naming(first.name):
        is_series = options.task == "forecast"
        expected = Expected(label=options.label, may_be_one_column=is_series, keeps_empty_rows=is_series)
        raw = open_table(first.path, options, expected, scratch)
        selection = select_columns(raw, options)
        reading = first_reading(raw, options, selection.categorical)
        batches = raw.batches(selection.positions, first.name)
        table = Table(scratch, with_missing_emptied(batches, selection.positions, reading))
    if nested := [name for name in [selection.label, *selection.features] if name in raw.nested]:
        raise Invalid.at(
            "ignore", f"The cells of {some_of(nested)} are lists or bytes. Add them to `ignore`."
        )
    warnings = named(first.name, raw.warnings)
    for file in others:
        with naming(file.name):
            warnings += _append(table, file, selection, reading, options, scratch)
    return Loaded(table, raw, selection, reading, warnings)


def first_reading(raw: RawTable, options: DatasetOptions, verbatim: list[str]) -> Reading:
    """What is known before any cell has been looked at."""
    return Reading(
        names=raw.names,
        has_header=any(raw.header),
        verbatim=verbatim,
        missing=options.missing,
        delimiter=options.delimiter,
        sheet=raw.sheet,
    )


@contextmanager
def naming(file: str) -> Iterator[None]:
    """Says which of several files is at fault."""
    try:
        yield
    except Invalid as error:
        messages = named(file, [fault.message for fault in error.faults])
        pairs = zip(error.faults, messages, strict=True)
        raise Invalid([Fault(place=fault.place, message=message) for fault, message in pairs]) from None


def named(file: str, messages: list[str]) -> list[str]:
    return [f"In {file!r}: {message}" if file else message for message in messages]


def _append(
    table: Table,
    file: TableFile,
    selection: Selection,
    reading: Reading,
    options: DatasetOptions,
    scratch: Scratch,
) -> list[str]:
    expected = Expected(options.label, reading.names if reading.has_header else (), sheet=reading.sheet)
    raw = open_table(file.path, options, expected, scratch)
    positions = match_columns(raw, reading, selection.features, selection.label, selection.ignored)
    batches = raw.batches(positions, file.name, SPLITS.index(file.split))
    part = Table(scratch, with_missing_emptied(batches, positions, reading))
    if all(cell == "" for cell in part.cells(selection.label)):
        return [
            f"{file.name!r} has no labels in {selection.label!r}, and was left out. A model can predict them."
        ]
    absent = [name for name in selection.ignored if name not in positions]
    table.extend(
        batch._replace(columns=batch.columns | dict.fromkeys(absent, [""] * len(batch.lines)))
        for batch in part.batches()
    )
    own = [warning for warning in raw.warnings if reading.has_header or "has no header" not in warning]
    known = set(map(loosely, reading.names))
    unknown = [name for name in raw.header if name and loosely(name) not in known]
    return named(file.name, [*own, *left_out("columns, which train lacks,", unknown)])


def read_table(loaded: Loaded, options: DatasetOptions) -> Samples:
    raw, selection, warnings = loaded.raw, loaded.selection, loaded.warnings
    table = keep_labelled(loaded.table, selection.label, warnings)
    surveys = survey_columns(table, selection.positions)
    reading = find_formats(replace(loaded, table=table), surveys, options)
    typer = ColumnTyper(table, reading, warnings)
    columns = [typer.column_of(surveys[name], name in raw.declared_text) for name in selection.features]
    ignored = [_ignored_column(table, surveys[name], reading) for name in selection.ignored]

    kept = find_columns(reading.names, options.keep, "keep")
    codes, decisions = find_codes_of_columns(table, columns, reading, kept)
    reading = reading.model_copy(update={"missing_codes": codes})
    label = surveys[selection.label]
    labelled = read_labels(table, label, reading, options, label.name in raw.declared_text, warnings)
    inputs = choose_inputs(labelled, label.name, columns, ignored, options)

    encoders = [ColumnEncoder(column, labelled.reading) for column in inputs.columns]
    return Samples(
        labels=labelled.labels,
        shape=(len(encoders),),
        dtype=np.dtype(np.float32),
        chunks=(as_inputs(encode_columns(batch, encoders)) for batch in labelled.table.batches()),
        columns=inputs.columns,
        label=label.name,
        reading=labelled.reading,
        splits=inputs.splits,
        decisions=[*inputs.decisions, *decisions],
        warnings=[*warnings, *inputs.warnings],
    )


def find_formats(loaded: Loaded, surveys: Mapping[str, Survey], options: DatasetOptions) -> Reading:
    """How numbers and dates are written."""
    table, raw, selection, reading = loaded.table, loaded.raw, loaded.selection, loaded.reading
    loose = [surveys[name] for name in selection.features if name not in selection.categorical]
    numeric = [
        survey for survey in loose if survey.is_mostly_numbers and survey.name not in raw.declared_text
    ]
    decimal = find_decimal_mark(table, numeric, surveys[selection.label], raw, options)
    dated = [survey.name for survey in loose if _is_dated(survey)]
    orders = (
        dict.fromkeys(dated, options.date_order) if options.date_order else find_date_orders(table, dated, {})
    )
    for name in selection.ignored:  # Nobody is asked about a column that they left out.
        if _is_dated(surveys[name]) and (
            order := options.date_order or OrderEvidence(table.cells(name)).order
        ):
            orders[name] = order
    accounting = [survey.name for survey in numeric if survey.is_accounting]
    return reading.model_copy(update={"decimal": decimal, "date_orders": orders, "dash_is_zero": accounting})


def _is_dated(survey: Survey) -> bool:
    return survey.count("date") > survey.count("text", *NUMBERS)


def _ignored_column(table: Table, survey: Survey, reading: Reading) -> Column:
    try:
        return ColumnTyper(table, reading, warnings=[]).column_of(survey, is_text=False)
    except Invalid:  # Its odd cells may be why it is ignored.
        return category_column(survey.name)


def find_decimal_mark(
    table: Table, numeric: list[Survey], label: Survey, raw: RawTable, options: DatasetOptions
) -> DecimalMark:
    """The label has a say only after the features, and only if it is no mere name of a class."""
    if evident := options.decimal or evident_decimal_mark(numeric):
        return evident
    if may_be_a_quantity(table, label, options):
        numeric = [*numeric, label]
    return evident_decimal_mark(numeric) or assumed_decimal_mark(numeric, raw.delimiter)
