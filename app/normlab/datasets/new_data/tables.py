"""New rows for a model of a table."""

import re
from collections.abc import Iterator, Sequence

from normlab.datasets.archive import Scratch
from normlab.datasets.format import Column, Manifest, Reading
from normlab.datasets.new_data.encoded import Chunk, Encoded, Report
from normlab.datasets.new_data.rows import RowEncoder
from normlab.datasets.options import ReadingOptions
from normlab.datasets.signals.recordings import is_ts
from normlab.datasets.tables.cells import MISSING, is_symbol, text_of
from normlab.datasets.tables.columns import find_date_orders
from normlab.datasets.tables.formats import open_table
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.number_formats import (
    Survey,
    assumed_decimal_mark,
    evident_decimal_mark,
    survey_columns,
)
from normlab.datasets.tables.reader import TableFile, named, naming
from normlab.datasets.tables.selection import match_columns, with_missing_emptied
from normlab.datasets.tables.table import RawTable, Table
from normlab.errors import Invalid

FILE_COLUMN = "file"
FROM_0_1_0 = (
    "This model's dataset was stored by normlab 0.1.0, which did not record how its cells were written. "
    "Units and the decimal mark are taken from the new data, dates are categories, and any `missing` "
    "of the upload must be given again."
)


def open_files(
    manifest: Manifest, files: Sequence[TableFile], options: ReadingOptions, scratch: Scratch
) -> dict[str, RawTable]:
    reading = stored_reading(manifest, options)
    values = {*manifest.classes, *(each for column in manifest.columns for each in column.categories or ())}
    expected = Expected(
        names=reading.names,
        values=frozenset(values),
        sheet=reading.sheet,
        keeps_empty_rows=True,
    )
    opening = as_uploaded(options, reading)
    tables = {}
    for file in files:
        with naming(file.name):
            if is_ts(file.path, options.encoding):
                raise Invalid.at(
                    "file", "The model takes a table, not signals or arrays that differ in their shapes."
                )
            tables[file.name] = open_table(file.path, opening, expected, scratch)
    return tables


def as_uploaded(options: ReadingOptions, reading: Reading) -> ReadingOptions:
    """With the upload's delimiter, unless another is given. A wrong one shows; a wrong encoding would not."""
    return options.model_copy(update={"delimiter": options.delimiter or reading.delimiter})


def stored_reading(manifest: Manifest, options: ReadingOptions) -> Reading:
    """What a manifest of arrays or of 0.1.0 lacks is worked out from its columns."""
    reading = manifest.reading
    update: dict[str, object] = {"missing": [*reading.missing, *options.missing]}
    if not reading.names:
        names = [*(column.name for column in manifest.columns), *filter(None, [manifest.label])]
        if names and all(re.fullmatch(r"column[0-9]{1,6}", name) for name in names):
            names = [f"column{n}" for n in range(1, 1 + max(int(name[6:]) for name in names))]
        known = {column.name: column.categories or [] for column in manifest.columns}
        known[manifest.label or ""] = manifest.classes
        update |= {
            "names": names,
            "verbatim": [name for name in known if not MISSING.isdisjoint(known[name])],
        }
    return reading.model_copy(update=update)


def from_tables(
    manifest: Manifest, tables: dict[str, RawTable], options: ReadingOptions, scratch: Scratch
) -> Encoded:
    report, reading = Report(), stored_reading(manifest, options)
    if manifest.format_version == 1 and manifest.label:
        report.warnings.append(FROM_0_1_0)
    features, label = [column.name for column in manifest.columns], manifest.label or ""
    table, carried = Table(scratch), dict[str, None]()
    for file, raw in tables.items():
        with naming(file):
            used = match_columns(raw, reading, features, manifest.label)
            others = _unused_columns(raw, used, taken={*features, label, *([FILE_COLUMN] if file else [])})
            for batch in with_missing_emptied(raw.batches(used | others, file), used, reading):
                source = {FILE_COLUMN: [file] * len(batch.lines)} if file and FILE_COLUMN not in used else {}
                carried |= dict.fromkeys([*source, *others])
                table.extend(
                    [batch._replace(columns={label: [""] * len(batch.lines), **batch.columns, **source})]
                )
        report.warnings += named(file, raw.warnings)
    if not table.rows:
        raise Invalid.at("file", "The table has no rows to predict for.")

    has_labels = any(cell != "" for cell in table.cells(label))
    delimiter = next(iter(tables.values())).delimiter
    manifest, reading = adapted(manifest, reading, table, options, delimiter)
    encoder = RowEncoder(manifest, reading, report, from_workbook=any(raw.sheet for raw in tables.values()))

    def chunks() -> Iterator[Chunk]:
        for batch in table.batches():
            blank = [""] * len(batch.lines)
            x, notes = encoder.inputs((batch.columns[name] for name in features), batch.place)
            yield Chunk(
                x,
                {name: [text_of(cell) for cell in batch.columns.get(name, blank)] for name in carried},
                encoder.labels(batch.columns[label], batch.place) if has_labels else None,
                notes,
            )

    return Encoded(table.rows, list(carried), has_labels, chunks(), report)


def _unused_columns(raw: RawTable, used: dict[str, int], taken: set[str]) -> dict[str, int]:
    """Under names that no other column has."""
    others: dict[str, int] = {}
    positions = set(used.values())
    for position, name in enumerate(raw.names):
        if position not in positions:
            others[f"{name} ({position + 1})" if name in taken or name in others else name] = position
    return others


def adapted(
    manifest: Manifest,
    reading: Reading,
    table: Table,
    options: ReadingOptions,
    delimiter: str | None,
) -> tuple[Manifest, Reading]:
    """The stored formats settle what is ambiguous. Where the new cells themselves show another, they win."""
    numbers = [column.name for column in manifest.columns if column.type == "number" and not column.time]
    surveys = survey_columns(
        table, [*numbers, *([manifest.label] if manifest.label and manifest.target else [])]
    )
    is_old = manifest.format_version == 1
    decimal = options.decimal or evident_decimal_mark(list(surveys.values()))
    decimal = decimal or (
        assumed_decimal_mark(list(surveys.values()), delimiter) if is_old else reading.decimal
    )

    dated = [column.name for column in manifest.columns if column.time == "date"]
    if options.date_order:
        orders = dict.fromkeys(dated, options.date_order)
    else:
        orders = find_date_orders(table, dated, reading.date_orders)
    columns = [
        _with_unit(column, surveys[column.name], is_old) if column.name in surveys else column
        for column in manifest.columns
    ]
    return (
        manifest.model_copy(update={"columns": columns}),
        reading.model_copy(update={"decimal": decimal, "date_orders": orders}),
    )


def _with_unit(column: Column, survey: Survey, is_old: bool) -> Column:
    """A currency is only a workbook's formatting, so it may be new. 52% and 0.52 are not the same number."""
    is_harmless = not column.unit and is_symbol(survey.unit) and (is_old or survey.unit != "%")
    return column.model_copy(update={"unit": survey.unit}) if is_harmless else column
