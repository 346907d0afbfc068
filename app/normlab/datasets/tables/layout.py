"""Finds the titles, the header, the data and a row of totals among the rows of a text file or a sheet."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from normlab.datasets.names import loosely, some_of
from normlab.datasets.tables.cells import Cell, is_blank, is_symbol, parse_number, text_of
from normlab.datasets.tables.table import RawTable, Row
from normlab.errors import Invalid

SAMPLE_ROWS = 200
TOTALS = frozenset(
    spelled(word) + colon
    for word in (
        *("total", "totals", "grand total", "total general", "total général", "totale", "totaal", "sum"),
        *(
            "summe",
            "gesamt",
            "gesamtergebnis",
            "suma",
            "razem",
            "итого",
            "всего",
            "合计",
            "总计",
            "合計",
            "합계",
        ),
    )
    for spelled in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
)

NumberColumns = dict[int, str]
"""The usual unit at each position that holds numbers."""


@dataclass(frozen=True)
class Expected:
    """What is known of a table before it is read: its label at most, or all that another table showed."""

    label: str | None = None
    names: Sequence[str] = ()
    values: frozenset[str] = frozenset()
    """Known classes and categories."""
    sheet: str | None = None
    may_be_one_column: bool = False
    keeps_empty_rows: bool = False
    """For predictions, which must line up with the rows that they are for."""

    @cached_property
    def _loose_names(self) -> set[str]:
        return set(map(loosely, self.names))

    def find_header(self, rows: Sequence[Row]) -> tuple[int, int]:
        """The first row with the most of the expected names, and how many it has."""
        if not self.names or not rows:
            return 0, 0
        counts = [len(self._loose_names.intersection(map(loosely, _texts(row)))) for row in rows]
        return counts.index(max(counts)), max(counts)


def lay_out(
    sample: list[Row],
    rows: Iterable[Row],
    has_header: bool | None,
    expected: Expected,
    delimiter: str | None = None,
    sheet: str | None = None,
) -> RawTable:
    """`sample` is the beginning of `rows`, without the empty ones."""
    word = "line" if delimiter else "row"
    if not sample or not (expected.names or expected.may_be_one_column or usual_width(sample)):
        found = "only one column" if sample else "no rows"
        raise Invalid.at("file", f"The table has {found}. It needs a label, and columns to predict it from.")
    start, named = expected.find_header(sample)
    if named and has_header is not False:
        has_header = True
    else:
        start, has_header = _find_table(sample, has_header, expected.label, word)
    # A delimiter at the end of each line makes no column.
    width = min(usual_width(sample[start:]) or 1, max(map(_reach, sample[start:])))

    advice = f", or set `delimiter` if it is not {delimiter}" if delimiter else ""
    header = sample[start] if has_header else None
    warnings = _warnings(sample[:start], header, width, word)
    first_line = sample[start].line + has_header
    body: Iterator[Row] = (row for row in rows if row.line >= first_line)
    body = _checked(_without_empty(body, width, expected.keeps_empty_rows), header, width, word, advice)
    body = _without_totals(body, TOTALS - expected.values, word, warnings)
    names = _names(header, width, word, advice)
    return RawTable(names, body, word, delimiter, sheet, ends_with_label=not has_header, warnings=warnings)


def usual_width(rows: list[Row]) -> int:
    return max(statistics.multimode(len(row.cells) for row in rows if len(row.cells) > 1), default=0)


def _texts(row: Row) -> list[str]:
    return [text_of(cell) for cell in row.cells]


def _filled(row: Row) -> int:
    return sum(cell != "" for cell in row.cells)


def _reach(row: Row) -> int:
    """How many cells there are up to the last filled one."""
    return max(position for position, cell in enumerate(row.cells, start=1) if cell != "")


def _names(header: Row | None, width: int, word: str, advice: str) -> list[str]:
    if header is None:
        return [""] * width
    names = _texts(header)
    if len(names) == width - 1:  # R and pandas give the column of row names no cell in the header.
        return ["", *names]
    if len(names) < width or _reach(header) > width:
        raise Invalid.at(
            "file",
            f"{word.title()} {header.line} names {_reach(header)} columns, but the rows under it have "
            f"{width}. Fix it{advice}.",
        )
    return names[:width]


def _warnings(titles: list[Row], header: Row | None, width: int, word: str) -> list[str]:
    warnings = []
    if texts := [" ".join(filter(None, _texts(row))) for row in titles]:
        warnings.append(f"The {word}s above the table were skipped: {some_of(texts, 3)}.")
    if header is None:
        warnings.append(
            f"The table has no header, so its columns are named column1 to column{width}. "
            "If the first row does hold names, set `header` to true."
        )
    elif len(header.cells) < width:
        warnings.append("The header is one name short, so the first column was taken to be the unnamed one.")
    return warnings


def _without_empty(rows: Iterable[Row], width: int, keep: bool) -> Iterator[Row]:
    """A blank line is never a row, but one that has its separators may be."""
    for row in rows:
        if not row.is_empty:
            yield row
        elif keep and (len(row.cells) > 1 or width == 1):
            yield Row(row.line, [""] * width)


def _checked(rows: Iterable[Row], header: Row | None, width: int, word: str, advice: str) -> Iterator[Row]:
    """Every row of data, each with `width` cells."""
    names = header.cells if header and not all(map(parse_number, header.cells)) else None
    for row in rows:
        if row.cells == names:  # Files that were joined repeat their header.
            continue
        if len(row.cells) == width:
            yield row
        elif len(row.cells) > width >= _reach(row):
            yield Row(row.line, row.cells[:width])
        else:
            raise Invalid.at(
                "file",
                f"{word.title()} {row.line} has {len(row.cells)} cells where other rows have {width}: "
                f"{some_of(_texts(row), 4)}. Fix or remove it{advice}.",
            )


def _without_totals(
    rows: Iterable[Row], words: frozenset[str], word: str, warnings: list[str]
) -> Iterator[Row]:
    """Drops a last row that says "Total" in a column where no other row does."""

    def totals(row: Row) -> set[tuple[int, Cell]]:
        return set() if words.isdisjoint(row.cells) else {at for at in enumerate(row.cells) if at[1] in words}

    last, seen = None, set()
    for row in rows:
        if last:
            seen |= totals(last)
            yield last
        last = row
    if last and totals(last) - seen:
        warnings.append(
            f"The last {word}, {last.line}, holds totals, and was left out: {some_of(_texts(last), 4)}."
        )
    elif last:
        yield last


def _find_table(rows: list[Row], has_header: bool | None, label: str | None, word: str) -> tuple[int, bool]:
    """The row at which the table starts, and whether that row is its header."""
    width = usual_width(rows) or 1
    body = [row for row in rows if len(row.cells) == width]
    numeric = {at: unit for at in range(width) if (unit := _unit_of_numbers(body, at)) is not None}
    start = _find_start(rows, numeric, statistics.median_low(map(_reach, body)), label)
    if has_header is None:
        has_header = _is_header(rows[start], rows[start + 1 :], numeric, label, word)
    return start, has_header


def _unit_of_numbers(rows: list[Row], position: int) -> str | None:
    cells = [row.cells[position] for row in rows if not is_blank(row.cells[position])]
    numbers = filter(None, map(parse_number, cells))
    units = Counter("" if is_symbol(number.unit) else number.unit for number in numbers)
    return next((unit for unit, count in units.most_common(1) if 2 * count >= len(cells)), None)


def _is_number(cell: Cell, unit: str = "") -> bool:
    """A name such as 2B is no number, unless the column under it is in B."""
    number = parse_number(cell)
    return number is not None and (is_symbol(number.unit) or number.unit == unit)


def _numbers_and_words(row: Row, numeric: NumberColumns) -> tuple[int, int]:
    """What a row has in the columns of numbers."""
    are_numbers = [
        _is_number(cell, numeric[at])
        for at, cell in enumerate(row.cells)
        if at in numeric and not is_blank(cell)
    ]
    return are_numbers.count(True), are_numbers.count(False)


def _names_the_label(row: Row, below: list[Row], label: str | None) -> bool:
    return any(
        label and loosely(text) == loosely(label) and not _is_number(text) and not _recurs(row, at, below)
        for at, text in enumerate(_texts(row))
    )


def _recurs(row: Row, position: int, below: list[Row]) -> bool:
    cell = row.cells[position]
    others = (other for other in below if other.cells != row.cells and len(other.cells) > position)
    return cell != "" and any(other.cells[position] == cell for other in others)


def _find_start(rows: list[Row], numeric: NumberColumns, reach: int, label: str | None) -> int:
    """Titles and notes may come first: they are narrower than the table, and hold no data."""
    wide = []
    for index, row in enumerate(rows):
        below = rows[index + 1 :]
        if _reach(row) >= reach - 1 and _filled(row) > max(1, reach // 2):
            if _names_the_label(row, below, label):
                return index
            wide.append(index)
        if _is_data(row, below, numeric, reach):
            return min([*wide, index])
    return min(wide, default=0)


def _is_data(row: Row, below: list[Row], numeric: NumberColumns, reach: int) -> bool:
    """It has most of the numbers or, if they are missing, at least a value that other rows have too."""
    numbers, words = _numbers_and_words(row, numeric)
    if 2 * numbers > len(numeric) and _filled(row) > 1:
        return True
    is_sparse = bool(numeric) and not words and len(row.cells) >= reach
    return is_sparse and any(_recurs(row, at, below) for at in range(len(row.cells)))


def _is_header(row: Row, below: list[Row], numeric: NumberColumns, label: str | None, word: str) -> bool:
    if _names_the_label(row, below, label):
        return True
    if not numeric:
        return not any(_recurs(row, at, below) for at in range(len(row.cells)))
    numbers, words = _numbers_and_words(row, numeric)
    counts_up = list(filter(None, _texts(row))) == [str(n) for n in range(_filled(row))]
    if (numbers and words) or counts_up:
        raise Invalid.at(
            "header",
            f"{word.title()} {row.line} could hold names or data: {some_of(_texts(row), 5)}. "
            "Set `header` to true or false.",
        )
    return words > 0
