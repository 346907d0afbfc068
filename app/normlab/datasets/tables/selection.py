"""Finds the columns that the options name."""

import re
from collections import Counter
from dataclasses import dataclass

from normlab.datasets.labels import some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.spellings import loosely
from normlab.datasets.tables.store import Table
from normlab.errors import Invalid

USUAL_LABELS = ("label", "class", "target")


@dataclass(frozen=True)
class Selection:
    """Columns by position, counted from 1 as in messages and in SQL."""

    label: int
    features: list[int]
    categorical: list[int]


def select_columns(table: Table, options: DatasetOptions) -> Selection:
    label = _find(table, options.label, "label") if options.label else _default_label(table)
    ignored = {_find(table, name, "ignore") for name in options.ignore if name}
    categorical = [_find(table, name, "categorical") for name in options.categorical if name]
    if label in ignored:
        raise Invalid.at("ignore", f"{table.name(label)!r} is the label, so it cannot be ignored.")
    used = [position for position in range(1, len(table.names) + 1) if position not in ignored]
    if repeated := [name for name, count in Counter(map(table.name, used)).items() if count > 1]:
        raise Invalid.at(
            "file",
            f"Several columns are named {some_of(repeated)}. Rename them, or `ignore` one by position.",
        )
    if nested := [table.name(position) for position in table.nested if position not in ignored]:
        raise Invalid.at(
            "ignore", f"The cells of {some_of(nested)} are lists or bytes. Add them to `ignore`."
        )
    return Selection(label, [position for position in used if position != label], categorical)


def _find(table: Table, wanted: str, option: str) -> int:
    names = [table.name(position) for position in range(1, len(table.names) + 1)]
    exact = [position for position, name in enumerate(names, start=1) if name == wanted]
    loose = [position for position, name in enumerate(names, start=1) if loosely(name) == loosely(wanted)]
    match exact or loose:
        case [position]:
            return position
        case [] if re.fullmatch(r"-?[1-9][0-9]{0,8}", wanted) and abs(int(wanted)) <= len(names):
            return int(wanted) % (len(names) + 1)
        case []:
            raise Invalid.at(
                option,
                f"No column is named {some_of([wanted])}. Set `{option}` to a position from 1 to "
                f"{len(names)}, or to one of {some_of(names, 30)}.",
            )
        case positions:
            raise Invalid.at(option, f"The columns {positions} are all named {wanted!r}. Give a position.")


def _default_label(table: Table) -> int:
    if not any(table.names):
        table.warnings.append("The last column was taken as the label. `label` names another.")
        return len(table.names)
    usual = [position for position, name in enumerate(table.names, start=1) if loosely(name) in USUAL_LABELS]
    if len(usual) != 1:
        names = [table.name(position) for position in range(1, len(table.names) + 1)]
        raise Invalid.at("label", f"Set `label` to the column to predict: one of {some_of(names, 30)}.")
    return usual[0]
