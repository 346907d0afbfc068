"""Splits a text file into rows.

DuckDB's sniffer is not asked: it skips rows that do not fit its guess without a word, and reads
space-aligned text as one column. Here a row that does not fit is an error that names its line.
"""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from normlab.datasets.names import loosely
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables.cells import PADDED_DASH, parse_number, text_of
from normlab.datasets.tables.layout import SAMPLE_ROWS, Expected, lay_out, usual_width
from normlab.datasets.tables.table import RawTable, Row
from normlab.errors import Invalid

# In the order that breaks a tie: "1,5;2,5" has semicolons between decimal commas.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
SAMPLE_CHARACTERS = 1_000_000
LONGEST_LINE = 4_000_000


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise Invalid.at(
            "encoding",
            f"The file is not text in {encoding or 'UTF-8'}. If it is a table, set `encoding`: "
            "Excel saves cp1252 in Western Europe and America, and utf-16 as “Unicode text”.",
        ) from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), ""), start=1):
            if len(line) == LONGEST_LINE:
                raise Invalid.at("file", f"A line is longer than {LONGEST_LINE:,} characters.")
            if 3 * line.count("\0") >= len(line) and line.strip("\0\n"):  # As in UTF-16 without its mark.
                raise UnicodeError
            if "\0" in line:
                raise Invalid.at(
                    "file",
                    f"Line {number} holds a NUL character, which editors do not show. Remove it, "
                    "or export the table again.",
                )
            yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))


def read_delimited(path: Path, options: ReadingOptions, expected: Expected) -> RawTable:
    lines = list(_first_lines(read_lines(path, options.encoding)))
    quote = _find_quote(lines)
    candidates: list[str] = [options.delimiter] if options.delimiter else list(DELIMITERS)
    delimiter = max(candidates, key=lambda name: _fitness(lines, name, quote, expected))
    sample = _filled_rows(lines, delimiter, quote)
    rows = _split_rows(read_lines(path, options.encoding), delimiter, quote, strict=True)
    return lay_out(sample, rows, options.header, expected, delimiter=delimiter)


def _filled_rows(lines: Iterable[str], delimiter: str, quote: str) -> list[Row]:
    return [row for row in _split_rows(lines, delimiter, quote) if not row.is_empty]


def _split_rows(lines: Iterable[str], delimiter: str, quote: str, strict: bool = False) -> Iterator[Row]:
    """Trimmed, and without blank lines. Unless `strict`, an open quote swallows the lines after it."""
    character = DELIMITERS[delimiter]
    if delimiter == "space":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        padding_after_quote = re.compile(f"{quote} +(?=[{character}]|$)")
        lines = (padding_after_quote.sub(quote, line) for line in lines)
    reader = csv.reader(lines, delimiter=character, quotechar=quote, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            if cells := [cell.strip() for cell in raw]:
                if "-" in cells:
                    cells = [PADDED_DASH if c == "-" != was else c for c, was in zip(cells, raw, strict=True)]
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise Invalid.at("file", f"Line {line} cannot be read: {error}. Is a quote left open?") from None


def _first_lines(lines: Iterable[str]) -> Iterator[str]:
    count = characters = 0
    for line in lines:
        yield line
        count += bool(line.strip())
        characters += len(line)
        if count >= SAMPLE_ROWS or (characters > SAMPLE_CHARACTERS and count >= 10):
            return


def _find_quote(lines: list[str]) -> str:
    """Weka and some databases put cells in single quotes."""

    def lines_with(quote: str) -> int:
        cell = re.compile(f"(^|[,;|\t]) *{quote}[^{quote}]*{quote} *($|[,;|\t])|^{quote}[^{quote}]*{quote} ")
        return sum(cell.search(line) is not None for line in lines)

    return "'" if not lines_with('"') and 10 * lines_with("'") > len(lines) else '"'


def _fitness(lines: list[str], delimiter: str, quote: str, expected: Expected) -> tuple[int, ...]:
    """The right delimiter shows the expected names, the most lines of one width, and the most numbers."""
    try:
        rows = _filled_rows(lines, delimiter, quote)
    except Invalid:
        return ()
    header, named = expected.find_header(rows)
    width = 1 if named == 1 and len(rows[header].cells) == 1 else usual_width(rows)
    regular = [row for row in rows if len(row.cells) == width]
    cells = [text_of(cell) for row in regular for cell in row.cells]
    label = expected.label  # A number is a column's position.
    has_label = label is not None and not parse_number(label) and loosely(label) in map(loosely, cells)
    lines_read = len(regular) + "".join(cells).count("\n")
    return named, has_label, lines_read, sum(parse_number(cell) is not None for cell in cells)
