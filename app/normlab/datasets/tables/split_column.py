"""A column that says train, val or test for each row: of a table, a series or a listing of images."""

from collections.abc import Iterable

from normlab.datasets.format import SplitName
from normlab.datasets.names import SPLIT_SPELLINGS, loosely
from normlab.datasets.tables.cells import Cell, text_of


def splits_by_cell(cells: Iterable[Cell]) -> dict[Cell, SplitName]:
    """Empty unless every cell names a split. Any other column ends this at its first cell."""
    found: dict[Cell, SplitName] = {}
    for cell in cells:
        if cell not in found:
            if (split := SPLIT_SPELLINGS.get(loosely(text_of(cell)))) is None:
                return {}
            found[cell] = split
    return found
