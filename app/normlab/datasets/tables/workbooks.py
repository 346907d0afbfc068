"""Excel and OpenDocument workbooks, which calamine reads."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from normlab.datasets.archive import ZIP_MAGICS, Scratch, check_limit, open_zip, starts_with
from normlab.datasets.names import loosely, some_of
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables.cells import to_cell
from normlab.datasets.tables.layout import SAMPLE_ROWS, Expected, lay_out
from normlab.datasets.tables.table import RawTable, Row
from normlab.errors import Invalid

MAGICS = (*ZIP_MAGICS, b"\xd0\xcf\x11\xe0")
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})([0-9]{1,7})"[^>]*(?<!/)>')
SHEET_SIZE = "A sheet spans {} cells, from A1 to its last row and column"


def read_workbook(path: Path, options: ReadingOptions, expected: Expected, scratch: Scratch) -> RawTable:
    if starts_with(path, ZIP_MAGICS):
        _check_extents(path, scratch)
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        sheet = workbook.get_sheet_by_name(_choose_sheet(workbook, options.sheet, expected))
    except CalamineError as error:
        raise Invalid.at(
            "file",
            f"This is an Office file, but no workbook that can be read ({error}). Save it as .xlsx or CSV.",
        ) from None
    check_limit(sheet.height * sheet.width, "max_sheet_cells", scratch.limits, SHEET_SIZE)
    table = lay_out(_sample(sheet), _rows(sheet), options.header, expected, sheet=sheet.name)
    others = [name for name in workbook.sheet_names if name != sheet.name]
    if others and not options.sheet:
        table.warnings.append(
            f"The sheet {sheet.name!r} was read, and not {some_of(others)}. `sheet` names another."
        )
    return table


def _check_extents(path: Path, scratch: Scratch) -> None:
    """calamine allocates the whole rectangle of a sheet, even for two cells in opposite corners."""
    with open_zip(path, scratch) as parts:
        for name in (name for name in parts.names if name.startswith("xl/") and name.endswith(".xml")):
            height, width, rest = 0, 0, b""
            with parts.open(name) as stream:
                for block in iter(partial(stream.read, 2**20), b""):
                    cells, rest = FILLED_CELL.findall(rest + block), block[-256:]
                    height = max([height, *map(int, {row for _, row in cells})])
                    width = max([width, *map(_column_number, {letters for letters, _ in cells})])
                    check_limit(height * width, "max_sheet_cells", scratch.limits, SHEET_SIZE)


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _choose_sheet(workbook: CalamineWorkbook, wanted: str | None, expected: Expected) -> str:
    names = workbook.sheet_names
    if wanted:
        by_position = {str(position): name for position, name in enumerate(names, start=1)}
        by_name = {loosely(name): name for name in names}
        if found := wanted if wanted in names else (by_position | by_name).get(loosely(wanted)):
            return found
        raise Invalid.at("sheet", f"No sheet is named {some_of([wanted])}. There are {some_of(names, 30)}.")
    shown = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    shown.sort(key=lambda name: name != expected.sheet)
    # A sheet of notes has few rows of several cells, and does not name the columns that are looked for.
    wanted_names = Expected(names=expected.names or ([expected.label] if expected.label else []))
    with_data = None
    for name in shown:
        sample = _sample(workbook.get_sheet_by_name(name))
        is_table = sum(len(row.cells) - row.cells.count("") > 1 for row in sample) > 3
        if (is_table or expected.names) and wanted_names.find_header(sample)[1] > len(expected.names) // 2:
            return name
        if is_table and not wanted_names.names:
            return name
        with_data = with_data or (name if is_table else None)
    if not shown:
        raise Invalid.at("sheet", f"The workbook shows no sheet. Set `sheet` to one of {some_of(names, 30)}.")
    return with_data or shown[0]


def _sample(sheet: CalamineSheet) -> list[Row]:
    return list(itertools.islice((row for row in _rows(sheet) if not row.is_empty), SAMPLE_ROWS))


def _rows(sheet: CalamineSheet) -> Iterator[Row]:
    """Numbered as the sheet shows them."""
    for number, values in enumerate(sheet.iter_rows() if sheet.start else (), start=1):
        yield Row(number, [to_cell(value) for value in values])
