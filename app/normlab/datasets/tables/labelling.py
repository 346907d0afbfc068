"""Reads the label column, as classes or as a quantity."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Reading
from normlab.datasets.labels import (
    FEW_CLASSES,
    Labels,
    are_too_many_classes,
    check_class_count,
    quantity_warnings,
    split_labels,
    split_targets,
    usual_spellings,
)
from normlab.datasets.names import in_natural_order, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.cells import is_symbol, text_of
from normlab.datasets.tables.encoder import UNREADABLE, as_labels, label_encoder
from normlab.datasets.tables.survey import Survey
from normlab.datasets.tables.table import Table
from normlab.errors import Invalid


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
        return options.task == "regression"
    return table.has_more_values_than(FEW_CLASSES, survey.name)


def read_labels(
    table: Table,
    survey: Survey,
    reading: Reading,
    options: DatasetOptions,
    is_text: bool,
    warnings: list[str],
) -> Labelled:
    """`is_text` if the file declares that it is."""
    name, verbatim = survey.name, survey.name in reading.verbatim
    misfit = survey.misfit(reading.decimal)
    numbers = None
    if options.task == "regression" or (survey.is_mostly_numbers and not (misfit or verbatim or is_text)):
        zeros = [*reading.dash_is_zero, *([name] if survey.is_accounting else [])]
        as_quantity = reading.model_copy(update={"label_unit": survey.unit, "dash_is_zero": zeros})
        numbers = label_encoder(name, [], as_quantity).whole_column(table)
        if options.task == "regression" or (options.task is None and _is_a_quantity(numbers, survey)):
            if misfit:
                raise misfit if survey.is_mostly_numbers else _no_quantity(survey)
            return _read_targets(table, name, numbers, as_quantity, options.seed, warnings)
        if not np.isfinite(numbers).all():
            numbers = None

    counts = Counter(map(text_of, table.cells(name)))
    if verbatim:
        classes = set(counts)
    elif numbers is not None and _are_whole_with_decimals(numbers, survey):  # 1 and 1.0 are one class.
        classes = {str(int(number)) for number in np.unique(numbers)}
    else:
        classes = _merge_spellings(name, counts, warnings)
    if not verbatim:
        if (
            misfit
            and survey.is_mostly_numbers
            and not options.task
            and are_too_many_classes(len(classes), table.rows)
        ):
            raise misfit
        check_class_count(len(classes), table.rows, "label")
    if numbers is not None and options.task is None:
        warnings.extend(quantity_warnings(numbers))
    ordered = in_natural_order(classes)
    y = as_labels(label_encoder(name, ordered, reading).whole_column(table), ordered)
    assert y.min() >= 0
    return Labelled(table, split_labels(ordered, y, table.splits(), options.seed), reading)


def _is_a_quantity(numbers: NDArray[np.float64], survey: Survey) -> bool:
    values = np.unique(numbers[~np.isnan(numbers)])
    are_measured = is_symbol(survey.unit) and len(values) > FEW_CLASSES and (values != np.floor(values)).any()
    return bool(are_measured) or are_too_many_classes(len(values), len(numbers))


def _are_whole_with_decimals(numbers: NDArray[np.float64], survey: Survey) -> bool:
    """Codes such as 007 and +1 keep their spelling."""
    has_marks = bool(survey.of("point", "comma", "either")) and is_symbol(survey.unit)
    return has_marks and bool(((numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)).all())


def _no_quantity(survey: Survey) -> Invalid:
    return Invalid.at("task", f"Regression predicts a number, and {survey.strays[0]} is none.")


def _read_targets(
    table: Table, name: str, numbers: NDArray[np.float64], reading: Reading, seed: int, warnings: list[str]
) -> Labelled:
    for row in np.flatnonzero(numbers == UNREADABLE)[:1]:
        raise Invalid.at("file", f"The number in {table.place(row)} of {name!r} is past float32.")
    has_label = ~np.isnan(numbers)
    table = keep_labelled(table, name, warnings, has_label)
    return Labelled(table, split_targets(as_labels(numbers[has_label], []), table.splits(), seed), reading)


def _merge_spellings(name: str, counts: Counter[str], warnings: list[str]) -> set[str]:
    usual = usual_spellings(counts)
    if merged := [spelling for spelling in counts if usual[spelling] != spelling]:
        warnings.append(
            f"The labels {some_of(merged)} joined {some_of([usual[spelling] for spelling in merged])}, from "
            f"which they differ only in letter case or punctuation. To keep them apart, add {name!r} to "
            "`categorical`."
        )
    return set(usual.values())
