"""Describes the columns that a model takes, and warns of those that will mislead it."""

import re
from collections import Counter, defaultdict

import numpy as np

from normlab.datasets.format import Column
from normlab.datasets.labels import TRAIN, Labels, in_natural_order, some_of
from normlab.datasets.tables.numbers import NUMBER_FORMS, Survey, find_misfit
from normlab.datasets.tables.spellings import loosely
from normlab.datasets.tables.store import Table

MOST_CATEGORIES = 1000
MOST_LEVELS = 10
FEWEST_ROWS_TO_JUDGE = 10

CATEGORIES = """
SELECT position, cell, count(*) OVER (PARTITION BY position), sum(count(*)) OVER (PARTITION BY position)
FROM labelled_cells
WHERE list_contains($1, position) AND cell IS NOT NULL AND get_bit($2::BIT, rank::INTEGER) = 1
GROUP BY position, cell
QUALIFY row_number() OVER (PARTITION BY position ORDER BY count(*) DESC, min(rank)) <= $3
"""


def check_numbers(table: Table, candidates: dict[int, Survey], decimal: str) -> set[int]:
    """Which of these columns of mostly numbers are read as numbers. It raises on a stray cell."""
    numeric = set()
    for position, survey in candidates.items():
        misfit = find_misfit(table, position, survey, decimal)
        if misfit is None:
            numeric.add(position)
        elif survey.of("text") and _has_few_levels(table, position):
            word = some_of([survey.of("text")[0].example])
            table.warnings.append(
                f"{table.name(position)!r} mixes a few numbers with {word}, "
                "so it holds categories. If that stands for no value, add it to `missing`."
            )
        else:
            raise misfit
    return numeric


def _has_few_levels(table: Table, position: int) -> bool:
    """As in 2, 3, 4 and "5 or more", which lose nothing as categories."""
    [(levels, rows)] = table.rows(
        "SELECT count(DISTINCT cells[$1]), count(cells[$1]) FROM labelled", position
    )
    return bool(levels <= min(MOST_LEVELS, rows / 3))


def describe_columns(
    table: Table, surveys: dict[int, Survey], numeric: set[int], labels: Labels
) -> dict[int, Column]:
    categories = _fit_categories(table, [position for position in surveys if position not in numeric], labels)
    _warn_of_row_numbers(table, {position: surveys[position] for position in sorted(numeric)})
    columns = {}
    for position, survey in surveys.items():
        name = table.name(position)
        if position in numeric:
            columns[position] = Column(name=name, type="number", missing=survey.count("missing", "blank"))
        elif position in categories:
            found, missing = categories[position], survey.count("missing")
            columns[position] = Column(name=name, type="category", categories=found, missing=missing)
        elif table.names[position - 1] or not survey.is_empty:
            table.warnings.append(f"{name!r} has no value in the train split, and was left out.")
    return columns


def _fit_categories(table: Table, positions: list[int], labels: Labels) -> dict[int, list[str]]:
    if not positions:
        return {}
    in_train = np.where(labels.split == TRAIN, b"1", b"0").tobytes().decode()
    found = defaultdict(list)
    counts = {}
    for position, cell, distinct, rows in table.rows(CATEGORIES, positions, in_train, MOST_CATEGORIES):
        found[position].append(cell)
        counts[position] = distinct, rows
    categories = {position: in_natural_order(found[position]) for position in sorted(found)}
    for position, kept in categories.items():
        table.warnings.extend(_category_warnings(table.name(position), kept, *counts[position]))
    return categories


def _category_warnings(name: str, kept: list[str], distinct: int, rows: int) -> list[str]:
    warnings = []
    if rows >= FEWEST_ROWS_TO_JUDGE and distinct >= 0.8 * rows:
        warnings.append(_identifier_warning(name))
    elif distinct > len(kept):
        warnings.append(
            f"{name!r} has {distinct:,} categories. Only the {len(kept):,} most frequent are told apart."
        )
    spellings = Counter(map(loosely, kept))
    if alike := [category for category in kept if len(category) > 1 and spellings[loosely(category)] > 1]:
        warnings.append(f"In {name!r}, {some_of(alike)} differ only in case or spelling, and are kept apart.")
    return warnings


def _warn_of_row_numbers(table: Table, surveys: dict[int, Survey]) -> None:
    """Whole numbers that never repeat identify rows, if they are packed densely or named so."""
    whole = [
        position
        for position, survey in surveys.items()
        if survey.count("whole") == survey.count(*NUMBER_FORMS) >= FEWEST_ROWS_TO_JUDGE
    ]
    query = """
        SELECT position, (max(number(cell)) - min(number(cell))) / count(cell) FROM labelled_cells
        WHERE list_contains($1, position)
        GROUP BY position HAVING count(DISTINCT cell) = count(cell) ORDER BY 1
    """
    for position, spacing in table.rows(query, whole) if whole else []:
        name = table.name(position)
        if spacing < 1.5 or re.search(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$", name):
            table.warnings.append(_identifier_warning(name))


def _identifier_warning(name: str) -> str:
    return f"{name!r} looks like an identifier: its values hardly ever repeat. Add it to `ignore`."
