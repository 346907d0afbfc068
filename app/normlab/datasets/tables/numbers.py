"""Decides which columns hold numbers, and with which decimal mark, from every one of their cells."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from normlab.datasets.labels import some_of
from normlab.datasets.tables.spellings import MISSING_NUMBER, UNIT, WITH_COMMA, WITH_POINT
from normlab.datasets.tables.store import Table
from normlab.errors import Invalid

# "point" and "comma" read only with that decimal mark; "either" is 1.234, which reads both ways.
Form = Literal["missing", "blank", "whole", "point", "comma", "either", "text"]
NUMBER_FORMS: tuple[Form, ...] = ("whole", "point", "comma", "either")

SURVEY = """
SELECT position, form, unit, count(*), min(line), arg_min(cell, line)
FROM (
    SELECT *,
        CASE
            WHEN cell IS NULL THEN 'missing'
            WHEN regexp_full_match(cell, $1) THEN CASE
                WHEN NOT regexp_matches(cell, '[.,]') THEN 'whole'
                WHEN regexp_full_match(cell, $2) THEN 'either'
                ELSE 'point' END
            WHEN regexp_full_match(cell, $2) THEN 'comma'
            WHEN list_contains($3, lower(cell)) THEN 'blank'
            ELSE 'text'
        END AS form,
        CASE WHEN regexp_matches(cell, $4) THEN regexp_extract(cell, $4) ELSE '' END AS unit
    FROM labelled_cells
)
GROUP BY ALL ORDER BY min(line)
"""


@dataclass(frozen=True)
class Cells:
    """The cells of one column that are written alike, and the first of them."""

    form: Form
    unit: str
    count: int
    line: int
    example: str


@dataclass(frozen=True)
class Survey:
    groups: list[Cells]

    def of(self, *forms: Form) -> list[Cells]:
        return [group for group in self.groups if group.form in forms]

    def count(self, *forms: Form) -> int:
        return sum(group.count for group in self.of(*forms))

    @property
    def is_empty(self) -> bool:
        return not self.of("text", *NUMBER_FORMS)

    @property
    def is_mostly_numbers(self) -> bool:
        return self.count(*NUMBER_FORMS) > self.count("text")


def survey_columns(table: Table) -> dict[int, Survey]:
    groups = defaultdict(list)
    for position, *fields in table.rows(SURVEY, WITH_POINT, WITH_COMMA, MISSING_NUMBER, UNIT):
        groups[position].append(Cells(*fields))
    return {position: Survey(found) for position, found in groups.items()}


def find_decimal_mark(table: Table, numeric: dict[int, Survey]) -> str:
    points = sum(survey.count("point") for survey in numeric.values())
    commas = sum(survey.count("comma") for survey in numeric.values())
    if points or commas:
        return "point" if points >= commas else "comma"
    for position, survey in numeric.items():
        for cells in survey.of("either"):
            if "," in cells.example or table.usual_decimal is None:
                raise Invalid.at(
                    "decimal",
                    f"{_place(table, position, cells)} could have a decimal mark or a thousands mark. "
                    "Set `decimal` to point or comma.",
                )
    return "point"


def define_number_macro(table: Table, decimal: str) -> None:
    """Adds `number(cell)` to the database. It is null for a missing value."""
    mark = "." if decimal == "point" else ","
    bare = f"regexp_replace(replace(cell, '−', '-'), '[^-+0-9eE{mark}]', '', 'g')"
    slow = f"try_cast(replace({bare}, ',', '.') AS DOUBLE)"
    # Nearly every cell is plain, and spares the regular expression.
    quick = "try_cast(cell AS DOUBLE)" if decimal == "point" else "NULL"
    table.database.execute(f"CREATE MACRO number(cell) AS coalesce({quick}, {slow})")


def find_misfit(table: Table, position: int, survey: Survey, decimal: str) -> Invalid | None:
    """What keeps a column of mostly numbers from being read as numbers."""
    way_out = "add the column to `categorical` or `ignore`"
    for cells in survey.of("text"):
        return Invalid.at(
            "file",
            f"{_place(table, position, cells)} is no number, unlike most of the column. "
            f"Mend it, add it to `missing`, or {way_out}.",
        )
    for cells in survey.of("comma" if decimal == "point" else "point"):
        return Invalid.at(
            "decimal",
            f"{_place(table, position, cells)} has no decimal {decimal}, unlike other numbers of the table. "
            f"Mend it, set `decimal`, or {way_out}.",
        )
    first, *others = survey.of(*NUMBER_FORMS)
    for cells in others:
        if cells.unit != first.unit:
            return Invalid.at(
                "file",
                f"{_place(table, position, cells)} has another unit than {first.example!r}. "
                f"Mend it, or {way_out}.",
            )
    return None


def _place(table: Table, position: int, cells: Cells) -> str:
    return f"{some_of([cells.example])} in {table.row_word} {cells.line} of {table.name(position)!r}"
