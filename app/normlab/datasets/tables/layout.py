"""Finds the delimiter, the header and the rows in a text file.

DuckDB's sniffer is not asked: it skips rows that do not fit its guess without a word, and reads
space-aligned text as one column. Here a row that does not fit is an error that names its line.
"""

import csv
import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from normlab.datasets.labels import some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.spellings import is_blank, is_number, loosely
from normlab.errors import Invalid

# In the order that breaks a tie: "1,5;2,5" has semicolons between decimal commas.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
SAMPLE_LINES = 200
SAMPLE_CHARACTERS = 1_000_000
LONGEST_LINE = 4_000_000


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        """How many cells there are up to the last filled one."""
        return max(position for position, cell in enumerate(self.cells, start=1) if cell)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    titles: list[Row]
    header: Row | None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            while line := file.readline(LONGEST_LINE):
                if len(line) == LONGEST_LINE:
                    raise Invalid.at("file", f"A line is longer than {LONGEST_LINE:,} characters.")
                if "\0" in line:
                    raise UnicodeError
                yield unicodedata.normalize("NFC", line)
    except UnicodeError:
        raise Invalid.at(
            "encoding",
            f"The file is not text in {encoding or 'UTF-8'}. If it is a table, set `encoding`: "
            "Excel saves cp1252 in Western Europe and America, and utf-16 as “Unicode text”.",
        ) from None


def split_rows(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[Row]:
    """The rows that are not empty, trimmed. Unless `strict`, an open quote swallows the lines after it."""
    character = DELIMITERS[delimiter]
    if delimiter == "space":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        padding_after_quote = re.compile(f'" +(?=[{character}]|$)')
        lines = (padding_after_quote.sub('"', line) for line in lines)
    reader = csv.reader(lines, delimiter=character, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise Invalid.at("file", f"Line {line} cannot be read: {error}. Is a quote left open?") from None


def find_layout(lines: Iterable[str], options: DatasetOptions) -> Layout:
    sample = list(_first_lines(lines))
    delimiter: str = options.delimiter or max(DELIMITERS, key=lambda name: _fitness(sample, name))
    rows = list(split_rows(sample, delimiter))
    if not any(len(row.cells) > 1 for row in rows):
        found = "only one column" if rows else "no rows"
        raise Invalid.at("file", f"The table has {found}. It needs a label, and columns to predict it from.")
    usual_width = _usual_width(rows)
    body = [row for row in rows if len(row.cells) == usual_width]
    numeric = [position for position in range(usual_width) if _holds_numbers(body, position)]

    start = _find_start(rows, numeric, statistics.median_low(row.reach for row in body), options.label)
    # A delimiter at the end of each line makes no column.
    width = min(usual_width, max(row.reach for row in rows[start:]))
    has_header = options.header
    if has_header is None:
        has_header = _is_header(rows[start], rows[start + 1 :], numeric, options.label)
    return Layout(delimiter, width, rows[:start], rows[start] if has_header else None)


def data_rows(lines: Iterable[str], layout: Layout) -> Iterator[Row]:
    """Every row under the header, each with `layout.width` cells."""
    above = len(layout.titles) + (layout.header is not None)
    names = layout.header.cells if layout.header and not all(map(is_number, layout.header.cells)) else None
    for row in itertools.islice(split_rows(lines, layout.delimiter, strict=True), above, None):
        if row.cells == names:  # Files that were joined repeat their header.
            continue
        if len(row.cells) < layout.width or any(row.cells[layout.width :]):
            raise Invalid.at(
                "file",
                f"Line {row.line} has {len(row.cells)} cells where other rows have {layout.width}: "
                f"{some_of(row.cells, 4)}. Mend or remove it, or set `delimiter` if it is not "
                f"{layout.delimiter}.",
            )
        yield Row(row.line, row.cells[: layout.width])


def _first_lines(lines: Iterable[str]) -> Iterator[str]:
    count = characters = 0
    for line in lines:
        yield line
        count += bool(line.strip())
        characters += len(line)
        if count >= SAMPLE_LINES or (characters > SAMPLE_CHARACTERS and count >= 10):
            return


def _usual_width(rows: list[Row]) -> int:
    return max(statistics.multimode(len(row.cells) for row in rows if len(row.cells) > 1), default=0)


def _fitness(sample: list[str], delimiter: str) -> tuple[int, int]:
    """The right delimiter gives the most lines in rows of one width and, among equals, the most numbers."""
    try:
        rows = list(split_rows(sample, delimiter))
    except Invalid:
        return 0, 0
    width = _usual_width(rows)
    regular = [row for row in rows if len(row.cells) == width]
    cells = [cell for row in regular for cell in row.cells]
    return len(regular) + "".join(cells).count("\n"), sum(map(is_number, cells))


def _holds_numbers(rows: list[Row], position: int) -> bool:
    cells = [row.cells[position] for row in rows if not is_blank(row.cells[position])]
    return bool(cells) and 2 * sum(map(is_number, cells)) >= len(cells)


def _numbers_and_words(row: Row, numeric: list[int]) -> tuple[int, int]:
    """What a row has in the columns of numbers."""
    cells = [
        cell for position in numeric if not is_blank(cell := "".join(row.cells[position : position + 1]))
    ]
    numbers = sum(map(is_number, cells))
    return numbers, len(cells) - numbers


def _names_the_label(row: Row, below: list[Row], label: str | None) -> bool:
    return any(
        label
        and not is_number(cell)
        and loosely(cell) == loosely(label)
        and not _recurs(row, position, below)
        for position, cell in enumerate(row.cells)
    )


def _recurs(row: Row, position: int, below: list[Row]) -> bool:
    others = (other for other in below if other.cells != row.cells)
    return any(other.cells[position : position + 1] == [row.cells[position]] for other in others)


def _find_start(rows: list[Row], numeric: list[int], reach: int, label: str | None) -> int:
    """Titles and notes may come first: they are narrower than the table, and hold no data."""
    wide = []
    for index, row in enumerate(rows):
        below = rows[index + 1 :]
        if row.reach >= reach - 1 and row.filled > max(1, reach // 2):
            if _names_the_label(row, below, label):
                return index
            wide.append(index)
        if _is_data(row, below, numeric, reach):
            return min([*wide, index])
    return min(wide, default=0)


def _is_data(row: Row, below: list[Row], numeric: list[int], reach: int) -> bool:
    """It has most of the numbers or, if they are missing, at least a value that other rows have too."""
    numbers, words = _numbers_and_words(row, numeric)
    if 2 * numbers > len(numeric) and row.filled > 1:
        return True
    is_sparse = bool(numeric) and not words and len(row.cells) >= reach
    return is_sparse and any(cell and _recurs(row, at, below) for at, cell in enumerate(row.cells))


def _is_header(row: Row, below: list[Row], numeric: list[int], label: str | None) -> bool:
    if _names_the_label(row, below, label):
        return True
    if not numeric:
        return not any(cell and _recurs(row, position, below) for position, cell in enumerate(row.cells))
    numbers, words = _numbers_and_words(row, numeric)
    counts_up = [cell for cell in row.cells if cell] == [str(n) for n in range(row.filled)]
    if (numbers and words) or counts_up:
        raise Invalid.at(
            "header",
            f"Line {row.line} could hold names or data: {some_of(row.cells, 5)}. "
            "Set `header` to true or false.",
        )
    return words > 0
