"""Reads the label column, as classes or as a quantity."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Reading
from normlab.datasets.labels import (
    FEW_CLASSES,
    Labels,
    are_too_many_classes,
    check_class_count,
    class_labels,
    target_labels,
    usual_spellings,
)
from normlab.datasets.names import in_natural_order, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.cells import is_symbol, text_of
from normlab.datasets.tables.encoder import UNREADABLE, as_labels, label_encoder
from normlab.datasets.tables.missing_codes import find_missing_codes, is_usual_code
from normlab.datasets.tables.number_formats import Survey
from normlab.datasets.tables.selection import find_columns
from normlab.datasets.tables.table import Table
from normlab.datasets.task_choice import choose_task
from normlab.errors import Invalid
from normlab.text import counted


@dataclass(frozen=True)
class Labelled:
    table: Table
    """Only the rows that have a label."""
    labels: Labels
    reading: Reading


def keep_labelled(
    table: Table, label: str, warnings: list[str], has_label: NDArray[np.bool] | None = None
) -> Table:
    if has_label is None:
        has_label = np.fromiter((cell != "" for cell in table.cells(label)), np.bool)
    if not has_label.any():
        raise Invalid.at("file", f"No row has a label in {label!r}.")
    if has_label.all():
        return table
    count = np.count_nonzero(~has_label)
    rows = "1 row has no label, and was" if count == 1 else f"{count:,} rows have no label, and were"
    warnings.append(f"{rows} dropped. The first is {table.place(int(has_label.argmin()))}.")
    return table.where(has_label)


def may_be_a_quantity(table: Table, survey: Survey, options: DatasetOptions) -> bool:
    if options.task or not survey.is_mostly_numbers:
        return options.task in ("regression", "forecast")
    return table.has_more_values_than(2, survey.name)


def read_labels(
    table: Table,
    survey: Survey,
    reading: Reading,
    options: DatasetOptions,
    is_text: bool,
    warnings: list[str],
) -> Labelled:
    """`is_text` if the file declares that it is."""
    name, misfit = survey.name, survey.misfit(reading.decimal)
    if options.task == "regression" and misfit:
        raise misfit if survey.is_mostly_numbers else _no_quantity(survey)
    may_be_numbers = survey.is_mostly_numbers and not (misfit or name in reading.verbatim or is_text)
    if options.task != "regression" and not may_be_numbers:
        if misfit and survey.is_mostly_numbers and not (options.task or name in reading.verbatim or is_text):
            _require_few_classes(table, name, misfit)
        return _read_classes(table, survey, reading, None, warnings)

    zeros = [*reading.dash_is_zero, *([name] if survey.is_accounting else [])]
    as_quantity = reading.model_copy(update={"label_unit": survey.unit, "dash_is_zero": zeros})
    numbers = label_encoder(name, [], as_quantity).whole_column(table)
    task, decisions = options.task, list[str]()
    if options.task != "classification" and name not in find_columns(reading.names, options.keep, "keep"):
        known = {code for codes in reading.missing_codes.values() for code in codes}
        if codes := _missing_codes(name, numbers, known, decisions):
            is_code = np.isin(numbers, codes)
            table, numbers = table.where(~is_code), numbers[~is_code]
            update = {"missing_codes": reading.missing_codes | {name: codes}}
            reading, as_quantity = reading.model_copy(update=update), as_quantity.model_copy(update=update)
    if task is None and not _are_written_as_codes(table, survey):
        task, decided = choose_task(numbers, name, survey.unit)
        decisions += decided
    if task == "regression":
        found = _read_targets(table, name, numbers, as_quantity, warnings)
    else:
        found = _read_classes(
            table, survey, reading, numbers if np.isfinite(numbers).all() else None, warnings
        )
    return replace(found, labels=replace(found.labels, decisions=decisions))


def _missing_codes(
    name: str, numbers: NDArray[np.float64], known: Collection[float], decisions: list[str]
) -> list[float]:
    """A row without a label is dropped, so an unusual code in many rows is not taken on trust."""
    codes = find_missing_codes(numbers, known)
    rows = int(np.isin(numbers, codes).sum())
    seen = f"{name!r} is {' or '.join(f'{code:g}' for code in codes)} in {counted(rows, 'row')}"
    if rows > len(numbers) / 5 and not all(is_usual_code(code) or code in known for code in codes):
        raise Invalid.at(
            "missing",
            f"{seen}, far from its other values. If that means no value, add it to `missing`. "
            f"If it is real, add {name!r} to `keep`.",
        )
    if codes:
        decisions.append(
            f"{seen}, far from its other values. That was read as no label, and those rows were left out. "
            f"If it is real, add {name!r} to `keep`."
        )
    return codes


def _are_written_as_codes(table: Table, survey: Survey) -> bool:
    """As 007 is. A few numbers with a letter, such as 1A and 2A, are codes too."""
    if len(survey.unit) == 1 and not is_symbol(survey.unit):
        return not table.has_more_values_than(FEW_CLASSES, survey.name)
    return any(
        isinstance(cell, str) and re.fullmatch("0[0-9]+", cell) for cell in set(table.cells(survey.name))
    )


def _require_few_classes(table: Table, name: str, misfit: Invalid) -> None:
    """One stray word must not turn a quantity into classes."""
    counts = Counter(table.cells(name))
    if are_too_many_classes(len(counts), table.rows) or (
        len(counts) > FEW_CLASSES and min(counts.values()) < 3
    ):
        raise misfit


def _read_classes(
    table: Table, survey: Survey, reading: Reading, numbers: NDArray[np.float64] | None, warnings: list[str]
) -> Labelled:
    name = survey.name
    counts = Counter(map(text_of, table.cells(name)))
    if name in reading.verbatim:
        classes = set(counts)
    else:
        if numbers is not None and _are_whole_with_decimals(numbers, survey):  # 1 and 1.0 are one class.
            classes = {str(int(number)) for number in np.unique(numbers)}
        else:
            classes = _merge_spellings(name, counts, warnings)
        check_class_count(len(classes), table.rows, "label")
    ordered = in_natural_order(classes)
    y = as_labels(label_encoder(name, ordered, reading).whole_column(table), ordered)
    assert y.min() >= 0
    return Labelled(table, class_labels(ordered, y, table.splits()), reading)


def _are_whole_with_decimals(numbers: NDArray[np.float64], survey: Survey) -> bool:
    """Codes such as 007 and +1 keep their spelling."""
    has_marks = bool(survey.of("point", "comma", "either")) and is_symbol(survey.unit)
    return has_marks and bool(((numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)).all())


def _no_quantity(survey: Survey) -> Invalid:
    return Invalid.at("task", f"Regression predicts a number, and {survey.strays[0]} is none.")


def _read_targets(
    table: Table, name: str, numbers: NDArray[np.float64], reading: Reading, warnings: list[str]
) -> Labelled:
    for row in np.flatnonzero(numbers == UNREADABLE)[:1]:
        raise Invalid.at("file", f"The number in {table.place(row)} of {name!r} is past float32.")
    has_label = ~np.isnan(numbers)
    table = keep_labelled(table, name, warnings, has_label)
    return Labelled(table, target_labels(as_labels(numbers[has_label], []), table.splits()), reading)


def _merge_spellings(name: str, counts: Counter[str], warnings: list[str]) -> set[str]:
    usual = usual_spellings(counts)
    if merged := [spelling for spelling in counts if usual[spelling] != spelling]:
        warnings.append(
            f"The labels {some_of(merged)} joined {some_of([usual[spelling] for spelling in merged])}, from "
            f"which they differ only in letter case or punctuation. To keep them apart, add {name!r} to "
            "`categorical`."
        )
    return set(usual.values())
