"""Makes samples of an upload's .ts files, or of tables that have a signal in each row."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from normlab.datasets.archive import Scratch
from normlab.datasets.arrays import labels_of, whole_if_possible
from normlab.datasets.format import SPLITS, Reading
from normlab.datasets.labels import usual_spellings
from normlab.datasets.options import DatasetOptions
from normlab.datasets.signals.recordings import Recording, Spool, is_ts, read_rows, read_ts
from normlab.datasets.tables.formats import open_table
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.reader import TableFile, named, naming
from normlab.datasets.tables.selection import select_columns
from normlab.datasets.writer import Samples
from normlab.errors import Invalid

SHORTEST_UNDECLARED = 15
UCR_NAME = re.compile(r"_(TRAIN|TEST)\.(tsv|txt)(\.gz)?$")
AS_UCR = (
    "Each row is a label and then a signal, as in the UCR archive. "
    "To read the numbers as unordered columns, set `kind` to table."
)


def holds_signals(file: TableFile, options: DatasetOptions) -> bool:
    return options.kind == "signal" or is_ts(file.path, options.encoding) or _is_ucr(file, options)


def _is_ucr(file: TableFile, options: DatasetOptions) -> bool:
    """No header, and tabs between a whole number and many fractions, of which each is near the one before."""
    if options.kind or options.label not in (None, "1") or not len(rows := _first_rows(file.path)):
        return False
    if UCR_NAME.search(file.name):
        return True
    labels, values = rows[:, 0], rows[:, 1:]
    if options.label or values.shape[1] < SHORTEST_UNDECLARED or labels.size < 2:
        return False
    if (labels % 1).any() or not (values[:, -1] % 1).any():
        return False
    if np.nansum(np.diff(values) ** 2) < np.nansum((values - np.nanmean(values)) ** 2):
        return True
    raise Invalid.at(
        "kind",
        "The rows could be a label and then a signal, as in the UCR archive, or those of a table without a "
        "header. Set `kind` to signal or table.",
    )


def _first_rows(path: Path) -> np.ndarray:
    """None, unless all their cells are plain numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line for _ in range(20) if (line := file.readline(2**22).strip())]
    try:
        return np.array([line.split() for line in lines], float)
    except ValueError:
        return np.empty(0)


def read_signals(files: Sequence[TableFile], options: DatasetOptions, scratch: Scratch) -> Samples:
    spool, given, warnings, unlabelled = Spool(scratch), list[int](), list[str](), list[str]()

    def labelled(recordings: Iterator[Recording]) -> Iterator[Recording]:
        for recording in recordings:
            if recording.label:
                yield recording
            else:
                unlabelled.append(recording.place)

    task, label, reading, decisions = None, None, Reading(missing=options.missing), list[str]()
    for file in files:
        with naming(file.name):
            if is_ts(file.path, options.encoding):
                recordings, task = read_ts(file.path, options)
                if not task:
                    raise Invalid.at("file", "No line says @classLabel true or @targetLabel true.")
                spool.add(labelled(recordings))
            else:
                own = options
                if _starts_with_label(file, options):
                    own, decisions = options.model_copy(update={"label": "1", "header": False}), [AS_UCR]
                    task = None if (_first_rows(file.path)[:, 0] % 1).any() else "classification"
                raw = open_table(file.path, own, Expected(label=own.label), scratch)
                selection = select_columns(raw, own)
                label, positions = selection.label, [selection.positions[name] for name in selection.features]
                spool.add(labelled(read_rows(raw, positions, selection.positions[label], own)))
                update = {"names": raw.names, "has_header": any(raw.header), "ignored": selection.ignored}
                reading = reading.model_copy(update=update)
                warnings += named(file.name, [each for each in raw.warnings if "has no header" not in each])
        given += [SPLITS.index(file.split)] * (len(spool.labels) - len(given))
    if unlabelled:
        warnings.append(
            f"Signals without a label were dropped: {len(unlabelled):,}, first in {unlabelled[0]}."
        )

    labels = labels_of(_as_values(spool.labels), np.array(given, np.int8), options.task or task)
    longest = max(spool.lengths)
    return Samples(
        replace(labels, decisions=[*decisions, *labels.decisions]),
        (spool.channels, longest),
        np.dtype(np.float32),
        spool.chunks(longest),
        label=label,
        reading=reading,
        warnings=warnings,
    )


def _starts_with_label(file: TableFile, options: DatasetOptions) -> bool:
    if options.label not in (None, "1") or not len(rows := _first_rows(file.path)):
        return False
    return bool(options.label or UCR_NAME.search(file.name) or not (rows[:, 0] % 1).any())


def _as_values(labels: list[str]) -> np.ndarray:
    """1, 1.0 and 1.0e+00 are one class, as are yes and YES."""
    try:
        if np.isfinite(numbers := np.array(labels, np.float64)).all():
            return whole_if_possible(numbers)
    except ValueError:
        pass
    usual = usual_spellings(Counter(labels))
    return np.array([usual[label] for label in labels])
