"""Finds the columns that the options name, and those that one table shares with another."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from normlab.datasets.format import Reading
from normlab.datasets.names import loosely, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.cells import Missing
from normlab.datasets.tables.table import Batch, RawTable
from normlab.errors import Invalid

USUAL_LABELS = ("label", "class", "target")


@dataclass(frozen=True)
class Selection:
    label: str
    features: list[str]
    categorical: list[str]
    ignored: list[str]
    """They are no inputs, but may still say which rows belong together, or which came last."""
    positions: dict[str, int]


def select_columns(table: RawTable, options: DatasetOptions) -> Selection:
    names = table.names
    label = find_column(names, options.label, "label") if options.label else _default_label(table)
    ignored = {find_column(names, name, "ignore") for name in options.ignore if name}
    categorical = find_columns(names, options.categorical, "categorical")
    if label in ignored:
        raise Invalid.at("ignore", f"{names[label]!r} is the label, so it cannot be ignored.")
    used = [position for position in range(len(names)) if position not in ignored]
    if repeated := [name for name, count in Counter(names[at] for at in used).items() if count > 1]:
        raise Invalid.at(
            "file",
            f"Several columns are named {some_of(repeated)}. Rename them, or `ignore` one by position.",
        )
    features = [names[position] for position in used if position != label]
    spare = [position for position in sorted(ignored) if names.count(names[position]) == 1]
    positions = {names[position]: position for position in [*used, *spare]}
    return Selection(names[label], features, categorical, [names[position] for position in spare], positions)


def find_column(names: Sequence[str], wanted: str, option: str) -> int:
    exact = [position for position, name in enumerate(names) if name == wanted]
    match exact or [position for position, name in enumerate(names) if loosely(name) == loosely(wanted)]:
        case [position]:
            return position
        case [] if re.fullmatch(r"-?[1-9][0-9]{0,8}", wanted) and abs(int(wanted)) <= len(names):
            return int(wanted) % (len(names) + 1) - 1
        case []:
            raise Invalid.at(
                option,
                f"No column is named {some_of([wanted])}. Set `{option}` to a position from 1 to "
                f"{len(names)}, or to one of {some_of(names, 30)}.",
            )
        case positions:
            counted = [position + 1 for position in positions]
            raise Invalid.at(option, f"The columns {counted} are all named {wanted!r}. Give a position.")


def find_columns(names: Sequence[str], wanted: Iterable[str], option: str) -> list[str]:
    return [names[find_column(names, name, option)] for name in wanted if name]


def usual_label(names: Sequence[str]) -> int | None:
    usual = [position for position, name in enumerate(names) if loosely(name) in USUAL_LABELS]
    return usual[0] if len(usual) == 1 else None


def _default_label(table: RawTable) -> int:
    if (usual := usual_label(table.names)) is not None:
        return usual
    if not table.ends_with_label or not table.names:
        raise Invalid.at("label", f"Set `label` to the column to predict: one of {some_of(table.names, 30)}.")
    table.warnings.append("The last column was taken as the label. `label` names another.")
    return len(table.names) - 1


def match_columns(
    table: RawTable,
    reading: Reading,
    features: Sequence[str],
    label: str | None,
    optional: Sequence[str] = (),
) -> dict[str, int]:
    """Where another table has the features, and the others if it does. Without a header, places count."""
    names = table.names
    if not any(table.header):
        without_label = [name for name in reading.names if name != label]
        layouts = [reading.names, without_label, list(features)]
        if not (fitting := [layout for layout in layouts if len(layout) == len(names)]):
            raise Invalid.at(
                "file",
                f"The table has {len(names)} columns, and no header that names {some_of(features, 30)}. "
                f"Add one, or give just these {len(features)} columns, in this order.",
            )
        names = fitting[0]

    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    wanted = [*features, *([label] if label else []), *optional]
    taken = {*reading.names, *wanted}
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in taken:
            loose.setdefault(loosely(name), []).append(position)
    found = {name: positions for name in wanted if (positions := exact.get(name) or loose.get(loosely(name)))}
    if absent := [name for name in features if name not in found]:
        columns = "column" if len(absent) == 1 else "columns"
        raise Invalid.at(
            "file", f"The table lacks the {columns} {some_of(absent, 30)}. It has {some_of(names, 30)}."
        )
    if repeated := [name for name, positions in found.items() if len(positions) > 1]:
        raise Invalid.at(
            "file", f"Several columns are named {some_of(repeated)}. Rename or remove the others."
        )
    return {name: positions[0] for name, positions in found.items()}


def with_missing_emptied(
    batches: Iterable[Batch], names: Collection[str], reading: Reading
) -> Iterator[Batch]:
    missing, verbatim = Missing(reading.missing), set(reading.verbatim)
    for batch in batches:
        emptied = {name: missing.emptied(batch.columns[name], name in verbatim) for name in names}
        yield batch._replace(columns={**batch.columns, **emptied})
