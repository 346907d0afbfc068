"""New signals: .ts files, arrays, or tables with one in each row."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Scratch
from normlab.datasets.arrays import Arrays, label_of_each_row
from normlab.datasets.format import SPLITS, Manifest
from normlab.datasets.names import loosely
from normlab.datasets.new_data.encoded import Chunk, Encoded, Note, Report
from normlab.datasets.new_data.rows import RowEncoder
from normlab.datasets.new_data.tables import stored_reading
from normlab.datasets.options import ReadingOptions
from normlab.datasets.signals.recordings import Recording, Spool, is_ts, read_rows, read_ts
from normlab.datasets.tables.cells import Lookup, text_of, to_cell
from normlab.datasets.tables.formats import open_table
from normlab.datasets.tables.layout import Expected
from normlab.datasets.tables.reader import TableFile, naming
from normlab.datasets.tables.table import RawTable, Row
from normlab.errors import Invalid
from normlab.text import counted

# In the dataset's standard deviations, as the root of the mean square.
FAR_BEYOND = 20
FAR = Note("its values are far beyond the dataset's", refuses=False)
ROWS_JUDGED = 50


class NewSignals:
    """Collects them on disk, since they are padded to the longest."""

    def __init__(self, manifest: Manifest, options: ReadingOptions, scratch: Scratch) -> None:
        self._manifest, self._scratch = manifest, scratch
        self._reading = stored_reading(manifest, options)
        self._options = options.model_copy(update={"missing": self._reading.missing})
        self._spool = Spool(scratch, manifest.shape[0])
        self._carried: dict[str, list[str]] = {}

    def from_files(self, files: Sequence[TableFile]) -> Encoded:
        expected = Expected(names=self._reading.names, may_be_one_column=True)
        for file in files:
            with naming(file.name):
                if is_ts(file.path, self._options.encoding):
                    self._spool.add(read_ts(file.path, self._options)[0])
                else:
                    self._add_table(open_table(file.path, self._options, expected, self._scratch))
            if file.name:
                self._carry("file", file.name, len(self._spool.lengths))
        return self._encoded()

    def from_table(self, raw: RawTable) -> Encoded:
        self._add_table(raw)
        return self._encoded()

    def from_arrays(self, arrays: Iterable[NDArray[Any]]) -> Encoded:
        """Each is one signal or several."""
        for x in arrays:
            self._spool.add(self._in_array(x, itertools.repeat("")))
        return self._encoded()

    def from_stored(self, arrays: Arrays) -> Encoded:
        for x, y in ((arrays.xs[split], arrays.ys.get(split)) for split in SPLITS if split in arrays.xs):
            labels = (
                map(text_of, map(to_cell, label_of_each_row(y, x).tolist())) if y else itertools.repeat("")
            )
            for chunk in x.chunks(x.dtype) if self._are_several(x.shape) else [x.mapped()]:
                self._spool.add(self._in_array(chunk, labels))
        if not arrays.xs:
            raise Invalid.at("file", "There are labels, but no samples to predict for.")
        return self._encoded()

    def _are_several(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 or (len(shape) == 2 and self._spool.channels == 1 and shape[1] > 1)

    def _in_array(self, x: NDArray[Any], labels: Iterator[str]) -> Iterator[Recording]:
        channels, stated = self._spool.channels, self._options.channels or self._reading.channels
        if x.dtype.kind not in "buif" or x.ndim not in (1, 2, 3) or not x.size:
            raise Invalid.at("file", f"The model takes N×{channels}×L numbers, not {x.dtype} of {x.shape}.")
        for values, label in zip(x if self._are_several(x.shape) else [x], labels, strict=False):
            place = f"x[{len(self._spool.lengths)}]"
            with np.errstate(over="ignore"):
                values = np.atleast_2d(values).astype(np.float32)
            if np.isinf(values).any():
                raise Invalid.at("file", f"{place} holds a value that is no finite float32.")
            is_last = values.shape[1] == channels and (len(values) != channels or stated == "last")
            yield Recording(values.T if is_last else values, label, place)

    def _add_table(self, raw: RawTable) -> None:
        rows = iter(raw.rows)
        first = list(itertools.islice(rows, ROWS_JUDGED))
        label, carried = self._find_columns(raw, first)
        positions = [at for at in range(len(raw.names)) if at != label and at not in carried]
        start = len(self._spool.lengths)

        def noted() -> Iterator[Row]:
            for count, row in enumerate(itertools.chain(first, rows), start):
                for at in carried:
                    self._carry(raw.names[at], "", count).append(text_of(row.cells[at]))
                yield row

        recordings = read_rows(replace(raw, rows=noted()), positions, label, self._options)
        if len(positions) == self._spool.channels and first:  # One signal, whose time runs down the rows.
            values = np.concatenate([each.values for each in recordings]).T
            self._carried, recordings = {}, iter([Recording(values, "", "the table")])
        self._spool.add(recordings)

    def _find_columns(self, raw: RawTable, first: list[Row]) -> tuple[int | None, list[int]]:
        """The label's position, and those of the other columns that are no values."""
        manifest, known = self._manifest, self._reading
        if any(raw.header) or len(raw.names) == len(known.names) > manifest.shape[1]:
            names = list(map(loosely, raw.names if any(raw.header) else known.names))
            others = set(map(loosely, [*known.ignored, manifest.label or "label"]))
            values = set(map(loosely, known.names)) - others
            label = next(
                (at for at, name in enumerate(names) if name == loosely(manifest.label or "label")), None
            )
            is_known = known.has_header and values <= set(names)
            carried = [
                at for at, name in enumerate(names) if (name not in values if is_known else name in others)
            ]
            return label, [at for at in carried if at != label]
        if manifest.has_padding:
            classes = Lookup(manifest.classes)
            is_labelled = all(classes.find(row.cells[0]) is not None for row in first)
        else:
            is_labelled = len(raw.names) == manifest.shape[1] + 1
        return 0 if is_labelled else None, []

    def _carry(self, name: str, cell: str, rows: int) -> list[str]:
        """Fills a carried column up to so many rows."""
        cells = self._carried.setdefault(name, [])
        cells += [cell] * (rows - len(cells))
        return cells

    def _encoded(self) -> Encoded:
        manifest, spool, report = self._manifest, self._spool, Report()
        usual, has_labels = manifest.shape[1], any(spool.labels)
        if not manifest.has_padding and (others := sum(length != usual for length in spool.lengths)):
            report.warnings.append(
                f"The model learned from signals of {usual:,} steps. Of these {len(spool.lengths):,}, "
                f"another length occurs in {others:,}."
            )
        carried = {name: self._carry(name, "", len(spool.lengths)) for name in self._carried}
        y = RowEncoder(manifest, self._reading, report).labels(spool.labels, lambda row: f"signal {row + 1}")
        mean, std = (np.array(each)[:, None] for each in (manifest.scaling.mean, manifest.scaling.std))

        def chunks() -> Iterator[Chunk]:
            start = far = 0
            for x in spool.chunks(max(usual, *spool.lengths)):
                rows = slice(start, start + len(x))
                is_far = np.nanmean(((x - mean) / std) ** 2, axis=(1, 2)) > FAR_BEYOND**2
                own = {name: cells[rows] for name, cells in carried.items()}
                yield Chunk(
                    x, own, y[rows] if has_labels else None, [FAR if each else None for each in is_far]
                )
                start, far = rows.stop, far + int(is_far.sum())
            if far:
                report.warnings.append(
                    f"The values of {counted(far, 'signal')} are far beyond the dataset's. "
                    "Give them in its units, and standardized if it was."
                )

        return Encoded(len(spool.lengths), list(carried), has_labels, chunks(), report)
