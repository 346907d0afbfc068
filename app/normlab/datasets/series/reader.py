"""Decides what a table to forecast holds: its times, its series, its splits and its inputs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from normlab.datasets.format import SPLITS, Column, Reading, Timing
from normlab.datasets.names import in_natural_order, some_of, words_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.series.times import find_time, has_zone
from normlab.datasets.tables.categories import FEWEST_ROWS
from normlab.datasets.tables.cells import text_of
from normlab.datasets.tables.columns import ColumnTyper
from normlab.datasets.tables.grouping import TIME_WORDS
from normlab.datasets.tables.leaks import ID_WORDS, INDEX_NAMES
from normlab.datasets.tables.missing_codes import find_codes_of_columns
from normlab.datasets.tables.number_formats import NUMBERS, WORDS, Survey, survey_columns
from normlab.datasets.tables.reader import Loaded, find_formats
from normlab.datasets.tables.selection import find_column, find_columns
from normlab.datasets.tables.split_column import splits_by_cell
from normlab.datasets.tables.table import Batch, Table
from normlab.errors import Invalid

MOST_CATEGORIES = 32


@dataclass(frozen=True)
class Series:
    table: Table
    columns: list[Column]
    """The label first."""
    timing: Timing
    """Its step is still to be found."""
    reading: Reading
    decisions: list[str]
    warnings: list[str]


def read_series(loaded: Loaded, options: DatasetOptions) -> Series:
    table, selection, names = loaded.table, loaded.selection, loaded.reading.names
    if options.split in ("random", "group"):
        raise Invalid.at("split", "A forecast is scored on the latest rows, so `split` can only be time.")
    if not table.rows:
        raise Invalid.at("file", "The table has no rows.")
    surveys = survey_columns(table, selection.positions)
    reading = find_formats(loaded, surveys, options)
    timing = _find_timing(next(table.batches()), selection.label, names, options)
    table = without_empty_rows(table, timing)
    others = [name for name in selection.features if name not in (*timing.groups, *timing.parts.values())]
    kept, decisions = {*find_columns(names, options.keep, "keep"), *reading.verbatim}, list[str]()

    if name := next((each for each in others if each not in kept and _names_splits(table, each)), None):
        others.remove(name)
        if not options.split:
            table = Table(table.scratch, (_with_splits(batch, name) for batch in table.batches()))
            decisions.append(f"{name!r} gives each row's split. `split` can also be time.")

    label = surveys[selection.label]
    if misfit := label.misfit(reading.decimal) if label.is_mostly_numbers else _no_quantity(label):
        raise misfit
    columns, unused = [Column(name=label.name, type="number", unit=label.unit)], []
    typer = ColumnTyper(table, reading, loaded.warnings)
    if counter := timing.parts.get("number"):
        typer.warn_of_serials(counter)
    for survey in map(surveys.__getitem__, others):
        if column := _input(table, survey, typer, survey.name in kept):
            columns.append(column)
        else:
            unused.append(survey.name)
    if unused:
        decisions.append(
            f"Left out: {some_of(unused)}. An input is a column of numbers that do not count the rows, or "
            f"of 2 to {MOST_CATEGORIES} recurring categories."
        )
    if not timing.parts and (times := [name for name in unused if TIME_WORDS & set(words_of(name))]):
        loaded.warnings.append(
            f"{some_of(times)} cannot be read as times, so the first row is taken for the oldest."
        )
    codes, decided = find_codes_of_columns(table, columns, reading, kept)
    zeros = [*reading.dash_is_zero, *[label.name] * label.is_accounting]
    reading = reading.model_copy(update={"missing_codes": codes, "dash_is_zero": zeros})
    return Series(table, columns, timing, reading, [*decisions, *decided], loaded.warnings)


def _find_timing(first: Batch, label: str, names: Sequence[str], options: DatasetOptions) -> Timing:
    def column(wanted: str, option: str) -> str:
        name = names[find_column(names, wanted, option)]
        if name == label or name not in first.columns:
            raise Invalid.at(
                option, f"`{option}` needs a column with a name of its own, other than the label."
            )
        return name

    group = options.group or ""
    wanted = [group] if group in names else filter(None, re.split(r"\s*,\s*", group))
    groups = [column(name, "group") for name in wanted]
    time = column(options.time, "time") if options.time else None
    first = first._replace(columns={name: cells for name, cells in first.columns.items() if name != label})
    parts = find_time(first, time, groups)
    unit = "seconds" if parts.keys() - {"number"} else "numbers"
    return Timing(parts=parts, groups=groups, unit=unit, is_utc=has_zone(first, parts))


def without_empty_rows(table: Table, timing: Timing) -> Table:
    """Where only its place tells a row's time, an empty one is a step without values."""

    def filled(batch: Batch) -> list[bool]:
        return [row.count("") < len(row) for row in zip(*batch.columns.values(), strict=True)]

    names = [*timing.parts.values(), *timing.groups]
    if not names or "" not in table.cells(names[0]):
        return table
    return Table(table.scratch, (batch.where(filled(batch)) for batch in table.batches()))


def _names_splits(table: Table, name: str) -> bool:
    found = set(splits_by_cell(cell for cell in table.cells(name) if cell != "").values())
    return "train" in found and len(found) > 1


def _with_splits(batch: Batch, name: str) -> Batch:
    cells = batch.columns[name]
    if "" in cells:
        raise Invalid.at("split", f"{name!r} gives no split in {batch.place(cells.index(''))}.")
    splits = splits_by_cell(cells)
    return batch._replace(splits=[SPLITS.index(splits[cell]) for cell in cells])


def _no_quantity(label: Survey) -> Invalid:
    found = f"{label.strays[0]} is none" if label.strays else f"{label.name!r} has none"
    return Invalid.at("label", f"A forecast predicts numbers, and {found}.")


def _input(table: Table, survey: Survey, typer: ColumnTyper, is_kept: bool) -> Column | None:
    name, words = survey.name, words_of(survey.name)
    if 2 * survey.count("date", "clock") >= survey.count(*NUMBERS, *WORDS):
        return None
    column = typer.column_of(survey, is_text=False)
    if column.type == "number":
        is_named = words in (*INDEX_NAMES, ["index"], ["no"], ["column"]) or ID_WORDS & set(words[-1:])
        is_whole = survey.count("whole") == survey.count(*NUMBERS)
        return None if is_named and is_whole and not is_kept and _counts_rows(table, name) else column
    if table.has_more_values_than(MOST_CATEGORIES, name):
        return None
    counts = Counter(map(text_of, table.cells(name)))
    categories = in_natural_order(each for each in counts if each and counts[each] >= FEWEST_ROWS)
    is_constant = not categories or counts[categories[0]] == table.rows
    return None if is_constant else column.model_copy(update={"categories": categories})


def _counts_rows(table: Table, name: str) -> bool:
    cells = next(table.batches([name])).columns[name]
    return len(set(cells)) == len(cells)
