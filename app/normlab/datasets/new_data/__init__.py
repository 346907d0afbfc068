"""Turns new data into a model's inputs, with what the model's upload learned. Nothing here needs torch.

with encode(manifest, "new.csv") as encoded:
    for chunk in encoded:
        outputs = model(chunk.x)
    print(encoded.report.messages())
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normlab.datasets import idx, npz
from normlab.datasets.archive import Files, Scratch
from normlab.datasets.arrays import Arrays
from normlab.datasets.format import Manifest
from normlab.datasets.images.pixels import is_image_name
from normlab.datasets.names import left_out, some_of
from normlab.datasets.new_data import arrays, images, series, tables
from normlab.datasets.new_data.encoded import Chunk, Encoded, Note, Report, Tally
from normlab.datasets.new_data.in_memory import RAGGED, Ragged, as_numbers, image_names, recognise
from normlab.datasets.new_data.signals import NewSignals
from normlab.datasets.options import ReadingOptions
from normlab.datasets.packing import ORDER_FILE
from normlab.datasets.tables.bundle import choose_tables
from normlab.datasets.tables.reader import TableFile
from normlab.datasets.tables.table import RawTable
from normlab.datasets.text import Corpus, open_corpus
from normlab.datasets.uploads import SingleFile, open_upload, table_files
from normlab.errors import Invalid
from normlab.limits import Limits

__all__ = ["Chunk", "Encoded", "Note", "Report", "Tally", "encode", "open_text"]


@contextmanager
def encode(
    manifest: Manifest,
    data: object,
    options: ReadingOptions | None = None,
    *,
    name: str | None = None,
    limits: Limits | None = None,
    scratch_dir: Path | None = None,
) -> Iterator[Encoded]:
    """Gives one sample for each row, image or signal of `data`, in order and in bounded memory.

    `data` is the path of any file or folder that an upload may be, or of one image or array; a DataFrame;
    a dict or a list of them; a NumPy array or a list of them; or a PIL image, or a list of images or their
    paths. `options` override how the upload was read, and `name` is what to call a single image file.
    Raises `Invalid` or `TooLarge`: for a table on entering, and for the others also while iterating.
    """
    with tempfile.TemporaryDirectory(dir=scratch_dir) as folder, ExitStack() as stack:
        reader = _Reader(
            manifest, options or ReadingOptions(), Scratch(Path(folder), limits or Limits()), stack
        )
        if not isinstance(data, str | os.PathLike):
            yield reader.from_memory(data)
            return
        if not (path := Path(data)).exists():
            raise Invalid.at("file", f"There is no file or folder {str(path)!r}.")
        upload = stack.enter_context(open_upload(path, reader.scratch))
        if isinstance(upload, SingleFile):
            yield reader.from_file(upload, name or path.name)
        else:
            yield reader.from_files(upload)


@contextmanager
def open_text(
    data: object, options: ReadingOptions, limits: Limits | None = None, scratch_dir: Path | None = None
) -> Iterator[Corpus]:
    """For a language model, in place of `encode`."""
    if not isinstance(data, str | os.PathLike) or not os.path.exists(data):  # noqa: PTH110
        raise Invalid.at(
            "file", "The model scores a file or a folder of text. `generate` continues a prompt."
        )
    with (
        tempfile.TemporaryDirectory(dir=scratch_dir) as folder,
        open_upload(Path(data), Scratch(Path(folder), limits or Limits()), is_text=True) as upload,
    ):
        if isinstance(upload, SingleFile) and upload.kind != "table":
            raise Invalid.at("file", "The model takes text.")
        yield open_corpus(upload, options.encoding)


@dataclass(frozen=True)
class _Reader:
    manifest: Manifest
    options: ReadingOptions
    scratch: Scratch
    stack: ExitStack

    def from_file(self, file: SingleFile, name: str) -> Encoded:
        if file.kind in ("npy", "idx"):
            open_array = npz.open_array if file.kind == "npy" else idx.open_array
            return self._from_stored(Arrays({"test": open_array(file.path, name)}, {}, []))
        self._require(file.kind)
        if file.kind == "image":
            return images.from_list(self.manifest, [file.path], [name], self.scratch)
        return self._from_table_files([TableFile(file.path)])

    def from_files(self, files: Files) -> Encoded:
        manifest, names = self.manifest, files.names
        if ORDER_FILE in names:
            self._require("image")
            return images.from_ordered_zip(manifest, files)
        if npz.holds_samples(files):
            return self._from_stored(npz.find_arrays(files))
        if any(map(idx.is_idx_name, names)):
            return self._from_stored(idx.find_arrays(files))
        if len(names) == 1 and names[0].endswith(".npy"):  # np.savez calls an unnamed array arr_0.
            return self.from_file(SingleFile("npy", files.path(names[0])), names[0])
        if manifest.image and any(map(is_image_name, names)):
            return images.from_files(manifest, files, self.options)
        if not manifest.image and (found := choose_tables(names)):
            encoded = self._from_table_files(table_files(files, found))
            encoded.report.warnings += left_out("files", [name for name in names if name not in found])
            return encoded
        wanted = {"image": "images", "signal": "signals"}.get(manifest.kind, "a table")
        raise Invalid.at(
            "file", f"The model takes {wanted}, or an array named x, and got {some_of(names) or 'no files'}."
        )

    def from_memory(self, data: object) -> Encoded:
        manifest = self.manifest
        match recognise(data, manifest.reading.names), manifest.kind:
            case RawTable() as table, "signal" | "series" if not any(table.header):
                return self.from_memory(as_numbers(table))
            case RawTable() as table, "signal":
                return self._signals().from_table(table)
            case RawTable() as table, _:
                self._require("table")
                return self._from_tables({"": table})
            case list() as listed, _:
                self._require("image")
                return images.from_list(manifest, listed, image_names(listed), self.scratch)
            case Ragged(signals), "signal":
                return self._signals().from_arrays(signals)
            case np.ndarray() as array, "signal":
                return self._signals().from_arrays([array])
            case np.ndarray() as array, "series":
                return self._from_tables(series.as_table(manifest, array))
            case np.ndarray() as array, _:
                return arrays.from_array(manifest, array, self.options)
        raise Invalid.at("file", RAGGED)

    def _from_stored(self, stored: Arrays) -> Encoded:
        if self.manifest.kind == "signal":
            return self._signals().from_stored(stored)
        if self.manifest.kind == "series":
            x = np.concatenate([each.mapped() for each in stored.xs.values()] or [np.empty(0)])
            return self._from_tables(series.as_table(self.manifest, x))
        return arrays.from_stored(self.manifest, stored, self.options)

    def _from_table_files(self, files: list[TableFile]) -> Encoded:
        if self.manifest.kind == "signal":
            return self._signals().from_files(files)
        return self._from_tables(tables.open_files(self.manifest, files, self.options, self.scratch))

    def _from_tables(self, opened: dict[str, RawTable]) -> Encoded:
        if self.manifest.kind == "series":
            return series.from_tables(self.manifest, opened, self.options, self.scratch, self.stack)
        return tables.from_tables(self.manifest, opened, self.options, self.scratch)

    def _signals(self) -> NewSignals:
        return NewSignals(self.manifest, self.options, self.scratch)

    def _require(self, given: str) -> None:
        """`table` stands for any file of text."""
        kind, columns = self.manifest.kind, some_of([column.name for column in self.manifest.columns], 30)
        if (given == "image") == (kind == "image"):
            return
        wanted = {"image": "images, not a table", "signal": "signals: a .ts file, a table or an array"}
        raise Invalid.at(
            "file", f"The model takes {wanted.get(kind, f'one table, or rows, with the columns {columns}')}."
        )
