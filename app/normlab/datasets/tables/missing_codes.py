"""Finds the numbers that stand for no value, such as -200 among concentrations or 999 among ages."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Column, Reading
from normlab.datasets.names import some_of
from normlab.datasets.tables.encoder import UNREADABLE, ColumnEncoder
from normlab.datasets.tables.table import Table
from normlab.errors import Invalid

FEWEST_ROWS = 3
EXTREMES = 32
_USUAL_CODE = re.compile(
    r"-?(9{2,}[0-9]?|8{3,}|7{3,})(\.9+)?|-9(\.9+)?|3276[78]|-32768|65535|-?214748364[78]"
)


def is_usual_code(value: float) -> bool:
    return _USUAL_CODE.fullmatch(f"{value:.12g}") is not None


def find_codes_of_columns(
    table: Table, columns: Sequence[Column], reading: Reading, kept: Collection[str]
) -> tuple[dict[str, list[float]], list[str]]:
    """The codes of each column that has some, and the decisions in words."""
    numeric = [column for column in columns if column.type == "number" and not column.time]
    extremes = {column.name: _extremes(table, ColumnEncoder(column, reading)) for column in numeric}

    def search(known: Collection[float]) -> dict[str, list[float]]:
        found = {}
        for column in numeric:
            if column.name not in kept and (codes := find_missing_codes(extremes[column.name], known)):
                found[column.name] = codes
        return found

    known = {code for codes in search(()).values() for code in codes}
    found = search(known) if known else {}
    decisions = [
        f"{code:g} was read as no value in {some_of(names)}: it recurs, far from the other values. "
        "If it is real, add the column to `keep`."
        for code in sorted({code for codes in found.values() for code in codes})
        if (names := [name for name in found if code in found[name]])
    ]
    return found, decisions


def _extremes(table: Table, encode: ColumnEncoder) -> NDArray[np.float64]:
    """The lowest and highest values of a column, which are all that its codes depend on."""
    name, kept = encode.column.name, np.empty(0)
    for batch in table.batches([name]):
        values = encode(batch.columns[name])
        for row in np.flatnonzero(values == UNREADABLE)[:1]:
            raise Invalid.at(
                "file", f"The number in {batch.place(row)} of {some_of([name])} is past float32."
            )
        distinct, counts = np.unique(np.append(kept, values[~np.isnan(values)]), return_counts=True)
        counts[EXTREMES:-EXTREMES] = 0
        kept = distinct.repeat(counts.clip(max=FEWEST_ROWS))
    return kept


def find_missing_codes(values: NDArray[np.float64], known: Collection[float] = ()) -> list[float]:
    """`known` are the codes of other columns, which need not recur here. 0 is never one."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    codes: list[float] = []
    for end in (slice(None), slice(None, None, -1)):
        kept = ~np.isin(distinct, codes)
        ordered, recurs = distinct[kept][end], counts[kept][end] >= FEWEST_ROWS
        # Surveys have several in a row: 998 for "refused" and 999 for "unknown".
        for taken in (3, 2, 1):
            outer, others = ordered[:taken].tolist(), ordered[taken:]
            are_possible = all(recurs[at] or code in known for at, code in enumerate(outer))
            are_alike = taken == 1 or all(map(is_usual_code, outer))
            if are_possible and are_alike and len(others) > 1 and _is_code(outer[-1], others, known):
                codes += outer
                break
    return sorted(codes)


def _is_code(code: float, others: NDArray[np.float64], known: Collection[float]) -> bool:
    """`others` are distinct, and the one nearest to the code is first."""
    gap, span = abs(others[0] - code), np.ptp(others)
    is_usual = is_usual_code(code) or code in known
    if code < 0 <= others.min() and (is_usual or code.is_integer()):
        typical_step = np.median(np.abs(np.diff(others[:20])))
        return bool((code <= -9 and gap > 5 * typical_step) or gap > 2 * span)
    if is_usual:
        return bool(gap > (span if code < 0 else 2 * span))
    return bool(code != 0 and len(others) >= 20 and gap > (2 if code < 0 and code % 100 == 0 else 20) * span)
