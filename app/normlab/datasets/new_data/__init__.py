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
from pathlib import Path

from normlab.datasets import idx, npz
from normlab.datasets.archive import Files, Scratch
from normlab.datasets.arrays import Arrays
from normlab.datasets.format import Manifest
from normlab.datasets.images.pixels import is_image_name
from normlab.datasets.names import left_out, some_of
from normlab.datasets.new_data import arrays, images, tables
from normlab.datasets.new_data.encoded import Chunk, Encoded, Note, Report, Tally
from normlab.datasets.new_data.in_memory import image_names, recognise
from normlab.datasets.options import ReadingOptions
from normlab.datasets.packing import ORDER_FILE
from normlab.datasets.tables.bundle import choose_tables
from normlab.datasets.tables.reader import TableFile
from normlab.datasets.tables.table import RawTable
from normlab.datasets.uploads import SingleFile, open_upload, table_files
from normlab.errors import Invalid
from normlab.limits import Limits

__all__ = ["Chunk", "Encoded", "Note", "Report", "Tally", "encode"]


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
    """Gives one sample for each row or image of `data`, in order and in bounded memory.

    `data` is the path of any file or folder that an upload may be, or of one image or array; a DataFrame;
    a dict or a list of them; a NumPy array; or a PIL image, or a list of images or their paths.
    `options` override how the upload was read, and `name` is what to call a single image file.
    Raises `Invalid` or `TooLarge`: for a table on entering, and for images and arrays also while iterating.
    """
    with tempfile.TemporaryDirectory(dir=scratch_dir) as folder, ExitStack() as stack:
        scratch, options = Scratch(Path(folder), limits or Limits()), options or ReadingOptions()
        if not isinstance(data, str | os.PathLike):
            yield _from_memory(manifest, data, options, scratch)
            return
        if not (path := Path(data)).exists():
            raise Invalid.at("file", f"There is no file or folder {str(path)!r}.")
        upload = stack.enter_context(open_upload(path, scratch))
        if isinstance(upload, SingleFile):
            yield _from_file(manifest, upload, name or path.name, options, scratch)
        else:
            yield _from_files(manifest, upload, options)


def _from_file(
    manifest: Manifest, file: SingleFile, name: str, options: ReadingOptions, scratch: Scratch
) -> Encoded:
    if file.kind in ("npy", "idx"):
        open_array = npz.open_array if file.kind == "npy" else idx.open_array
        return arrays.from_stored(manifest, Arrays({"test": open_array(file.path, name)}, {}, []), options)
    _require(manifest, file.kind)
    if file.kind == "image":
        return images.from_list(manifest, [file.path], [name], scratch)
    return tables.from_files(manifest, [TableFile(file.path)], options, scratch)


def _from_files(manifest: Manifest, files: Files, options: ReadingOptions) -> Encoded:
    names = files.names
    if ORDER_FILE in names:
        _require(manifest, "image")
        return images.from_ordered_zip(manifest, files)
    if npz.holds_samples(files):
        return arrays.from_stored(manifest, npz.find_arrays(files), options)
    if any(map(idx.is_idx_name, names)):
        return arrays.from_stored(manifest, idx.find_arrays(files), options)
    if len(names) == 1 and names[0].endswith(".npy"):  # np.savez calls an unnamed array arr_0.
        return _from_file(manifest, SingleFile("npy", files.path(names[0])), names[0], options, files.scratch)
    if manifest.image and any(map(is_image_name, names)):
        return images.from_files(manifest, files, options)
    if not manifest.image and (found := choose_tables(names)):
        encoded = tables.from_files(manifest, table_files(files, found), options, files.scratch)
        encoded.report.warnings += left_out("files", [name for name in names if name not in found])
        return encoded
    wanted = "images" if manifest.image else "a table"
    raise Invalid.at(
        "file", f"The model takes {wanted}, or an array named x, and got {some_of(names) or 'no files'}."
    )


def _from_memory(manifest: Manifest, data: object, options: ReadingOptions, scratch: Scratch) -> Encoded:
    match recognise(data, manifest.reading.names):
        case RawTable() as table:
            _require(manifest, "table")
            return tables.from_tables(manifest, {"": table}, options, scratch)
        case list() as listed:
            _require(manifest, "image")
            return images.from_list(manifest, listed, image_names(listed), scratch)
        case array:
            return arrays.from_array(manifest, array, options)


def _require(manifest: Manifest, kind: str) -> None:
    if kind != manifest.kind:
        columns = some_of([column.name for column in manifest.columns], 30)
        wanted = (
            "images, not a table" if manifest.image else f"one table, or rows, with the columns {columns}"
        )
        raise Invalid.at("file", f"The model takes {wanted}.")
