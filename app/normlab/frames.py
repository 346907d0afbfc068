"""Answers as tables: a pandas DataFrame, CSV, or HTML for a notebook."""

import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from normlab.text import printable

if TYPE_CHECKING:
    from pandas import DataFrame

Row = dict[str, Any]

MOST_ROWS_SHOWN = 50
MOST_COLUMNS_SHOWN = 20
LONGEST_CELL_SHOWN = 80
# A spreadsheet runs neither a number nor a sign alone, and both are common names of classes.
HARMLESS = re.compile(r"[+-](([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?)?")


class Tabular:
    """An answer that is a table too."""

    def to_rows(self) -> list[Row]:
        """A flat dictionary for each row."""
        raise NotImplementedError

    def to_dataframe(self) -> "DataFrame":
        """As a pandas DataFrame. normlab does not install pandas."""
        import pandas

        return pandas.DataFrame(self.to_rows())

    def to_csv(self) -> str:
        """No cell is one that a spreadsheet would run as a formula, or a terminal as an escape."""
        rows, text = self.to_rows(), io.StringIO()
        columns = _columns(rows)
        writer = csv.writer(text)
        if rows:
            writer.writerow(map(csv_cell, columns))
        writer.writerows([csv_cell(row.get(column)) for column in columns] for row in rows)
        return text.getvalue()

    def _repr_html_(self) -> str:
        return html_table(self.to_rows())


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Row:
    """`{"a": {"b": 1}}` is `{"a.b": 1}`."""
    row: Row = {}
    for key, value in nested.items():
        row |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return row


def csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not HARMLESS.fullmatch(value)
    return "'" * is_formula + printable(value.replace("\r\n", "\n"))


def html_table(rows: Sequence[Row], caption: str = "") -> str:
    """The first rows and columns, without the columns that are empty."""
    shown = rows[:MOST_ROWS_SHOWN]
    filled = [name for name in _columns(shown) if any(row.get(name) not in (None, "") for row in shown)]
    columns = filled[:MOST_COLUMNS_SHOWN]
    head = "".join(f"<th>{_html_cell(name)}</th>" for name in columns)
    body = "".join(
        f"<tr>{''.join(f'<td>{_html_cell(row.get(name))}</td>' for name in columns)}</tr>" for row in shown
    )
    above = f"<p>{html.escape(caption)}</p>" if caption else ""
    is_cut = len(rows) > len(shown) or len(filled) > len(columns)
    below = f"<p>{len(rows):,} rows. <code>to_dataframe()</code> has everything.</p>" if is_cut else ""
    table = (
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if rows else "<p>No rows.</p>"
    )
    return above + table + below


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _html_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M}"
    text = "" if value is None else str(value)
    return html.escape(text if len(text) <= LONGEST_CELL_SHOWN else text[: LONGEST_CELL_SHOWN - 1] + "…")
