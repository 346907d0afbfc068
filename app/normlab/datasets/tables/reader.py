"""Fits the encoder of an uploaded table, and reads it into one float32 for each kept column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normlab.datasets.archive import Scratch
from normlab.datasets.format import SPLITS, Column, DecimalMark, Reading, SplitName
from normlab.datasets.names import left_out, loosely, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.splits import split_samples
from normlab.datasets.tables.columns import ColumnFitter, find_date_orders, usual_date_order
from normlab.datasets.tables.encoder import ColumnEncoder, as_inputs, encode_columns
from normlab.datasets.tables.formats import open_table
from normlab.datasets.tables.labelling import keep_labelled, may_be_a_quantity, read_labels
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.selection import Selection, match_columns, select_columns, with_missing_emptied
from normlab.datasets.tables.survey import (
    NUMBERS,
    WORDS,
    Survey,
    assumed_decimal_mark,
    evident_decimal_mark,
    survey_columns,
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


def read_tables(files: Sequence[TableFile], options: DatasetOptions, scratch: Scratch) -> Samples:
    """The first file says which columns there are, and the others must have them too."""
    first, *others = files
    with naming(first.name):
        raw = open_table(first.path, options, Expected(label=options.label), scratch)
        selection = select_columns(raw, options)
        reading = first_reading(raw, options, selection.categorical)
        batches = raw.batches(selection.positions, first.name)
        table = Table(scratch, with_missing_emptied(batches, selection.positions, reading))
    if nested := [name for name in selection.positions if name in raw.nested]:
        raise Invalid.at(
            "ignore", f"The cells of {some_of(nested)} are lists or bytes. Add them to `ignore`."
        )
    warnings = named(first.name, raw.warnings)
    for file in others:
        with naming(file.name):
            warnings += _append(table, file, selection, reading, options, scratch)
    return _fit(keep_labelled(table, selection.label, warnings), raw, selection, reading, options, warnings)


def first_reading(raw: RawTable, options: DatasetOptions, verbatim: list[str]) -> Reading:
    """What is known before any cell has been looked at."""
    return Reading(
        names=raw.names,
        has_header=any(raw.header),
        verbatim=verbatim,
        missing=options.missing,
        encoding=options.encoding,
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
    positions = match_columns(raw, reading, selection.features, selection.label)
    batches = raw.batches(positions, file.name, SPLITS.index(file.split))
    part = Table(scratch, with_missing_emptied(batches, positions, reading))
    if all(cell == "" for cell in part.cells(selection.label)):
        return [
            f"{file.name!r} has no labels in {selection.label!r}, and was left out. A model can predict them."
        ]
    table.extend(part.batches())
    own = [warning for warning in raw.warnings if reading.has_header or "has no header" not in warning]
    known = set(map(loosely, reading.names))
    unknown = [name for name in raw.header if name and loosely(name) not in known]
    return named(file.name, [*own, *left_out("columns, which train lacks,", unknown)])


def _fit(
    table: Table,
    raw: RawTable,
    selection: Selection,
    reading: Reading,
    options: DatasetOptions,
    warnings: list[str],
) -> Samples:
    surveys = survey_columns(table, selection.positions)
    label = surveys[selection.label]
    features = [surveys[name] for name in selection.features]
    loose = [survey for survey in features if survey.name not in selection.categorical]
    numeric = [
        survey for survey in loose if survey.is_mostly_numbers and survey.name not in raw.declared_text
    ]
    decimal = find_decimal_mark(table, numeric, label, raw, options)

    dated = [survey.name for survey in loose if survey.count("date") > survey.count("text", *NUMBERS)]
    if options.date_order:
        orders = dict.fromkeys(dated, options.date_order)
    else:
        orders = find_date_orders(table, dated, {}, usual_date_order(decimal, raw.delimiter), warnings)
    accounting = [survey.name for survey in numeric if survey.is_accounting]
    reading = reading.model_copy(
        update={"decimal": decimal, "date_orders": orders, "dash_is_zero": accounting}
    )

    labelled = read_labels(table, label, reading, options, label.name in raw.declared_text, warnings)
    table, reading = labelled.table, labelled.reading
    splits = split_samples(labelled.labels, options.seed)
    fitter = ColumnFitter(table, splits.of_sample, reading, warnings)
    columns: list[Column] = []
    for survey in features:
        if column := fitter.fit(survey, survey.name in raw.declared_text):
            columns.append(column)
        elif raw.header[selection.positions[survey.name]] or survey.of(*NUMBERS, *WORDS):
            warnings.append(f"{survey.name!r} has no value in the train split, and was left out.")
    if not columns:
        raise Invalid.at("file", f"No column is left to predict {label.name!r} from.")

    encoders = [ColumnEncoder(column, reading) for column in columns]
    return Samples(
        labels=labelled.labels,
        shape=(len(columns),),
        dtype=np.dtype(np.float32),
        chunks=(as_inputs(encode_columns(batch, encoders)) for batch in table.batches()),
        columns=columns,
        label=label.name,
        reading=reading,
        splits=splits,
        warnings=warnings,
    )


def find_decimal_mark(
    table: Table, numeric: list[Survey], label: Survey, raw: RawTable, options: DatasetOptions
) -> DecimalMark:
    """The label has a say only after the features, and only if it is no mere name of a class."""
    if evident := options.decimal or evident_decimal_mark(numeric):
        return evident
    if may_be_a_quantity(table, label, options):
        numeric = [*numeric, label]
    return evident_decimal_mark(numeric) or assumed_decimal_mark(numeric, raw.delimiter)
