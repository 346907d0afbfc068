"""Reads the label column."""

from collections import Counter
from typing import Any

import numpy as np

from normlab.datasets.labels import Labels, check_class_count, in_natural_order, some_of, split_labels
from normlab.datasets.tables.numbers import Survey, find_misfit
from normlab.datasets.tables.store import Table
from normlab.errors import Invalid

MOST_FRACTIONAL_CLASSES = 20


def read_classes(
    table: Table, position: int, survey: Survey, decimal: str, verbatim: bool, seed: int
) -> Labels:
    codes: dict[tuple[Any, ...], int] = {}
    batches = table.batches(2**16, "SELECT cells[$1], number(cells[$1]) FROM labelled", position)
    y = np.fromiter((codes.setdefault(row, len(codes)) for batch in batches for row in batch), np.int64)
    spellings = [text for text, _ in codes]

    if verbatim:
        names = spellings
    elif survey.of("point", "comma", "either") and _are_all_numbers(table, position, survey, decimal):
        names = _number_names(table.name(position), spellings, [number for _, number in codes])
    else:
        names = _in_one_letter_case(table, position, dict(zip(spellings, np.bincount(y), strict=True)))
    if not verbatim:
        check_class_count(len(set(names)), len(y), "label")
    index = {name: rank for rank, name in enumerate(in_natural_order(set(names)))}
    return split_labels(list(index), np.array([index[name] for name in names])[y], None, seed)


def _are_all_numbers(table: Table, position: int, survey: Survey, decimal: str) -> bool:
    return not survey.of("blank") and find_misfit(table, position, survey, decimal) is None


def _number_names(column: str, spellings: list[str], numbers: list[float]) -> list[str]:
    """1, 1.0 and 1e+00 are one class."""
    if all(number.is_integer() for number in numbers):
        return [str(int(number)) for number in numbers]
    if len(spellings) > MOST_FRACTIONAL_CLASSES:
        raise Invalid.at(
            "label",
            f"{column!r} holds measurements such as {some_of(spellings, 3)}, and the task is classification. "
            "Set `label` to a column of classes, or add this one to `categorical`.",
        )
    return spellings


def _in_one_letter_case(table: Table, position: int, counts: dict[str, int]) -> list[str]:
    """Yes and YES are one class, spelled the more frequent way. The letters a and A stay two."""
    usual: dict[str, str] = {}
    for spelling, _ in Counter(counts).most_common():
        usual.setdefault(spelling.casefold(), spelling)
    names = [usual[spelling.casefold()] if len(spelling) > 1 else spelling for spelling in counts]
    if merged := [spelling for spelling, name in zip(counts, names, strict=True) if spelling != name]:
        table.warnings.append(
            f"The labels {some_of(merged)} joined the classes that differ from them only in letter case. "
            f"To keep them apart, add {table.name(position)!r} to `categorical`."
        )
    return names
