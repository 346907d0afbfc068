"""Weka's ARFF, as OpenML serves it. SciPy's reader is not asked: it refuses text and sparse rows."""

import re
from collections.abc import Iterable, Iterator

from normlab.datasets.names import some_of
from normlab.datasets.tables.cells import Cell
from normlab.datasets.tables.table import RawTable, Row
from normlab.errors import Invalid

QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
ATTRIBUTE = re.compile(rf"@attribute\s+({QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
VALUE = re.compile(rf"(?:{QUOTED}|[^,])+")
WORD = re.compile(rf"(?:{QUOTED}|[^,\s])+")
TRAILING_COMMENT = re.compile(rf"""((?:{QUOTED}|[^%'"])*+)%.*""")


def is_arff(lines: Iterable[str]) -> bool:
    return next((text for _, text in _statements(lines)), "").lower().startswith("@relation")


def read_arff(lines: Iterable[str]) -> RawTable:
    statements = _statements(lines)
    names, types = [], []
    for line, text in statements:
        if text.lower().startswith("@data"):
            break
        if (match := ATTRIBUTE.fullmatch(text)) and match[2].lower() != "relational":
            names.append(_unquoted(match[1]))
            types.append(match[2])
        elif not text.lower().startswith("@relation"):
            raise Invalid.at("file", f"Line {line} declares no plain ARFF attribute: {some_of([text])}.")
    is_text = [type_.startswith("{") or type_.lower() == "string" for type_ in types]
    # What a sparse row leaves out is 0, which for a nominal attribute is its first value.
    zeros = [_values(type_.strip("{}") or "?")[0] if type_.startswith("{") else "0" for type_ in types]
    declared = frozenset(name for name, text in zip(names, is_text, strict=True) if text)
    rows = (_row(line, text, zeros) for line, text in statements)
    return RawTable(names, rows, "line", ends_with_label=True, declared_text=declared)


def _statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, start=1):
        comment = TRAILING_COMMENT.match(line) if "%" in line else None
        if text := (comment[1] if comment else line).strip():
            yield number, text


def _row(line: int, text: str, zeros: list[str]) -> Row:
    if not text.startswith("{"):
        cells = _values(text)
        if len(cells) < len(zeros):  # Weka also takes tabs and spaces between values.
            cells = [_unquoted(value) for value in WORD.findall(text)]
    else:
        cells = list(zeros)
        for pair in VALUE.findall(text.strip("{} ")):
            index, _, value = pair.strip().replace("\t", " ", 1).partition(" ")
            if not index.isdecimal() or len(index) > 9 or int(index) >= len(cells):
                raise Invalid.at("file", f"Line {line} has {some_of([pair])}, which is no attribute's value.")
            cells[int(index)] = _unquoted(value)
    if len(cells) != len(zeros):
        raise Invalid.at("file", f"Line {line} has {len(cells)} values for {len(zeros)} attributes.")
    row: list[Cell] = ["" if cell == "?" else cell for cell in cells]
    return Row(line, row)


def _values(text: str) -> list[str]:
    return [_unquoted(value) for value in VALUE.findall(text)] or [""]


def _unquoted(value: str) -> str:
    value = value.strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return re.sub(r"\\(.)", r"\1", value[1:-1]).strip() if is_quoted else value
